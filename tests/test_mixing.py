"""Several sources: their shares, their losses, one for validation, and prompts from them."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainer
from tests.processes import run_ranks
from tests.projects import (
    CAPTIONS,
    assert_identical_runs,
    assert_same_training,
    metrics,
    photo,
    rarely,
    resumed_copy,
    sets,
)
from trainer.cache.manifest import Recipe
from trainer.cache.reader import CacheReader
from trainer.commands.plan import forecast
from trainer.data.mixing import mix
from trainer.training.run_length import batch_order


@pytest.fixture
def two(project):
    """With a second source of two images."""
    (folder := project.folder / "extra").mkdir()
    for number in range(2):
        photo(50 + number).save(folder / f"{number}.png")
    return project.set(f"data.sources.1={{path: {folder}, caption: extra}}")


@given(st.lists(st.tuples(st.integers(1, 5000), st.none() | st.floats(0.02, 0.24)), min_size=1, max_size=4))
def test_every_source_gets_its_share_and_the_others_the_rest_by_size(sources):
    sizes, shares = zip(*sources, (100, None), strict=True)
    factors, passes = mix(sizes, shares)
    found, rest = factors * sizes / (factors @ sizes), 1 - sum(filter(None, shares))
    free = sum(size for size, share in zip(sizes, shares, strict=True) if not share)
    expected = [share or rest * size / free for size, share in zip(sizes, shares, strict=True)]
    assert found == pytest.approx(expected, rel=0.0101) and factors.min() == passes


def test_shares_hold_for_what_is_trained_on_and_encode_nothing(two):
    two.preprocess()
    config = two.config("data.sources.1.share=0.25", "train.epochs=10")
    assert two.encodes("data.sources.1.share=0.25") == (0, 0)
    reader = CacheReader(two.manifest())
    held_out = np.flatnonzero(reader.source_numbers == 1)[:1].tolist()
    order = batch_order(reader, held_out, config, 8)
    seen = Counter(sample for step in range(1, 400) for batch in order.global_batch(step) for sample in batch)
    assert np.average(reader.source_numbers[list(seen)], weights=list(seen.values())) == pytest.approx(0.25, abs=0.01)
    planned = forecast(config, 1)
    assert [source.share for source in planned.summary.sources] == pytest.approx([0.75, 0.25], rel=0.01)
    assert (planned.samples_per_epoch, planned.epochs) == (15, pytest.approx(10, abs=0.6))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["data.sources.0.share=0.5", "data.sources.1.share=0.3"], "add up to 0.8, and not to 1"),
        (["data.sources.0.share=1"], "leave nothing"),
        (["data.sources.0.validation=true", "data.sources.1.validation=true"], "none to train on"),
        (["data.sources.0.validation=true", "data.sources.0.share=0.1"], "takes no `share`"),
    ],
)
def test_a_mix_that_cannot_be_is_refused(two, settings, words):
    with pytest.raises(trainer.UsageError, match=words):
        two.config(*settings)


def test_each_sources_loss_is_logged_and_a_mixed_run_resumes_exactly(two, seams):
    two.set("data.sources.1.share=0.5", "train.log_every=2", "train.steps=4").preprocess()
    sources, seen = CacheReader(two.manifest()).source_numbers, []

    def record(compute, _, batch):
        losses = compute()
        seen.extend(
            (batch.micro_batch.step, sources[n], loss)
            for n, loss in zip(batch.micro_batch.samples, losses.tolist(), strict=True)
        )
        return losses

    seams.around_loss(record)
    output = two.train()
    line = metrics(output)[1]
    expected = [np.mean([loss for step, own, loss in seen if step in (3, 4) and own == source]) for source in (0, 1)]
    assert line["loss_by_source"] == pytest.approx(
        dict(zip((str(two.photos), f"{two.folder}/extra"), expected, strict=True))
    )
    assert line["epoch"] == pytest.approx(4 * 8 / 22, rel=0.1) and 0.1 < line["peak_memory_gb"] < 24
    assert re.search(r"Loss by source.*legend.*/extra", (output / "report.html").read_text(), re.DOTALL)
    assert_identical_runs(two.train(into=resumed_copy(output, 2).name), output, 4)


@pytest.mark.exhaustive
def test_two_ranks_mix_and_log_as_one_process_does(two):
    alone = two.set("data.sources.1.share=0.5", "report.html=false", "train.steps=2", "checkpoint.every=1").train(
        into="alone"
    )
    run_ranks(two.file, *sets("data.sources=[]"), "--phase", "train", ranks=2)
    assert_same_training(two.output, alone, 2)
    assert metrics(two.output)[-1]["loss_by_source"] == pytest.approx(metrics(alone)[-1]["loss_by_source"], rel=1e-3)


def test_a_source_for_validation_changes_no_weight_and_is_all_that_is_validated(two, seams):
    two.set("train.steps=3", "train.global_batch_size=4", "checkpoint.every=1")
    validated = []
    seams.on_batch(lambda _, batch: validated.extend(batch.micro_batch.samples), during="validating")
    output = two.train("data.sources.1.validation=true", "validation.levels=1")
    texts = two.manifest().table("texts").to_pylist()
    assert {texts[sample]["captions"][0] for sample in validated} == {"extra"} and len(validated) == 2 * 4
    assert_identical_runs(output, two.train(f"data.sources=[{two.photos}]", into="without"), 3)

    shutil.copy(two.photos / "01.png", two.folder / "extra/copy.png")
    assert forecast(two.config("data.sources.1.validation=true", "validation.split=0.05"), 1).held_out >= 4


def test_an_image_that_a_source_for_validation_has_too_is_not_trained_on(two):
    shutil.copy(two.photos / "01.png", two.folder / "extra/copy.png")
    captions = two.set("data.sources.1.validation=true").captions()
    assert "01.png" not in captions and "extra/copy.png" in captions
    assert np.count_nonzero(CacheReader(two.manifest()).repeats) == 10
    assert "01.png" in forecast(two.config(), 1).summary.left_out[0]
    with pytest.raises(trainer.UsageError, match=r"Every image of data\.sources\.0 is also in a source for validation"):
        two.preprocess(f"data.sources.1.path={two.photos}")


def test_class_images_get_half_the_samples_unless_the_user_sets_shares(two):
    def class_share_and_epoch(*overrides):
        two.preprocess(*overrides)
        reader = CacheReader(two.manifest())
        order = batch_order(reader, [], two.config(*overrides), 8)
        seen = [sample for step in range(1, 400) for batch in order.global_batch(step) for sample in batch]
        return np.mean(reader.source_numbers[seen] == 0), order.samples_per_epoch

    two.set("data.sources.0.regularisation=true")
    share, epoch = class_share_and_epoch()
    assert share == pytest.approx(0.5, abs=0.01)
    assert epoch == 4  # the subject's two images, and as many of the eleven class images
    assert forecast(two.config(), 1).samples_per_epoch == 4
    assert class_share_and_epoch("data.sources.1.share=0.25")[0] == pytest.approx(0.75, abs=0.01)


def test_a_manifest_that_records_no_default_shares_mixes_by_size(two):
    two.preprocess("data.sources.0.regularisation=true")
    recipe = two.manifest().marker.recipe
    stored = Recipe.model_validate(recipe.model_dump(exclude={"shares"}))
    assert mix([11, 2], stored.source_shares).factors.tolist() == [1, 1]
    assert mix([11, 2], recipe.source_shares).factors.tolist() == [2, 11]


def test_prompts_from_the_data_need_no_text_encoder_and_serve_the_command_too(project):
    model, override = project.own_model()
    project.set(override, "train.steps=1", "sample={every: 1, from_data: 2, steps: 1}")
    assert project.encodes() == (11, len(CAPTIONS))
    shutil.move(model / "text_encoder", project.folder)
    prompts = [
        image["prompt"] for image in metrics(project.train(preprocess=False), "samples/index.jsonl")[-1]["images"]
    ]
    assert len(set(prompts) & set(CAPTIONS)) == 2
    shutil.move(project.folder / "text_encoder", model)
    assert [image.prompt for image in trainer.sample(project.config()).images] == prompts


@pytest.mark.parametrize("name", ["kontext", rarely("qwen-edit-plus"), rarely("sd1-controlnet"), rarely("wan21-i2v")])
def test_prompts_from_pairs_bring_their_references(family_project, name, caplog):
    project = family_project(name)
    own = shutil.copytree(project.photos, project.folder / "own")
    settings = ["train.steps=1", "sample.every=1", "sample.from_data=1", "sample.steps=1", "cache.name=examples"]
    if references := project.config().data.sources[0].references:
        own = shutil.copytree(references[0], project.folder / "before")
    settings.append(f"data.sources.0.{'references' if references else 'path'}={own}")
    (image,) = metrics(project.train(*settings), "samples/index.jsonl")[-1]["images"]
    assert image["references"][0].startswith(str(own)) and ("target" in image) == bool(references)
    shutil.rmtree(own)
    assert not (project.train(*settings, into="elsewhere", preprocess=False) / "samples").exists()
    assert "generates no samples" in caplog.text
