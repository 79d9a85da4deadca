"""A run that has begun goes on as it began, whatever becomes of its files, its model or the defaults."""

import json
import logging
import shutil

import pytest
import yaml

import trainer
from tests.hub import Hub
from tests.projects import assert_identical_runs, edit_weights, metrics, photo, saved_steps
from tools import config_reference
from trainer import UsageError
from trainer.cache.maintenance import prune_cache
from trainer.config import loading, shipped
from trainer.families import open_family

ONE_STEP = "train.max_minutes=1e-9"
ALLOW = "checkpoint.allow_data_change=true"


@pytest.fixture
def project(project):
    return project.set("train.global_batch_size=2", "train.steps=3")


@pytest.fixture
def release(project, monkeypatch):
    """Ships the project's config as `shipped.yaml`, with these sections replaced."""
    (folder := project.folder / "configs").mkdir()
    for module in (shipped, loading, config_reference):
        monkeypatch.setattr(module, "shipped_configs", lambda: folder)

    def release(name="shipped.yaml", **sections):
        (folder / name).write_text(yaml.safe_dump(yaml.safe_load(project.file.read_text()) | sections))
        (folder / shipped.CHECKSUMS).write_text(config_reference.render_checksums())
        return folder / name

    return release


def train(name, *overrides):
    return trainer.train(trainer.load_config(name, overrides))


def recorded(output, step):
    return json.loads((output / f"checkpoints/step-{step}/checkpoint.json").read_text())["provenance"]


def nudge_weights(folder):
    edit_weights(folder, lambda tensors: [tensor.mul_(1.01) for tensor in tensors.values()])


def add_photo(project, number):
    photo(number).save(project.photos / f"new{number}.png")
    (project.photos / f"new{number}.txt").write_text(f"photo {number}")


def test_every_shipped_config_is_known_as_such():
    assert all(map(shipped.is_shipped, shipped.shipped_configs().glob("*.yaml"))), "run tools.config_reference"


def test_changed_files_are_named_and_change_nothing(project, caplog):
    unbroken = project.train(into="unbroken")
    project.train(ONE_STEP)
    add_photo(project, 99)
    (project.photos / "01.txt").write_text("another caption")
    (project.photos / "02.jpg").unlink()
    result = trainer.train(project.config(ONE_STEP))
    assert (result.preprocess.samples, result.preprocess.images_encoded) == (11, 0)
    for words in ("1 image was added", "new99.png", "01.png", "02.jpg", ALLOW):
        assert words in caplog.text
    shutil.rmtree(project.photos)
    assert_identical_runs(project.train("sample={prompts: [a dog], every: 3, steps: 1}"), unbroken, 3)
    assert list(project.output.glob("samples/step-3/*.png"))


def test_a_moved_folder_is_no_change_but_other_images_or_settings_are_refused(project):
    project.train(ONE_STEP)
    began = recorded(project.output, 1)["dataset"]
    project.photos = project.photos.rename(project.folder / "moved")
    project.set(f"data.sources.0.path={project.photos}").train(ONE_STEP)
    assert recorded(project.output, 2)["dataset"] == began
    model, _ = project.own_model()
    nudge_weights(model / "vae")
    masks = shutil.copytree(project.photos, project.folder / "masks", ignore=shutil.ignore_patterns("*.txt"))
    for key, value in {"data.flip": "true", "model.vae": model / "vae", "data.sources.0.mask": masks}.items():
        with pytest.raises(UsageError, match=f"{key} was .* which gives other samples.*allow_data_change"):
            project.train(f"{key}={value}")

    project.empty_photos()
    add_photo(project, 98)
    with pytest.raises(UsageError, match=r"now holds other images.*--phase train"):
        project.train()
    assert recorded(project.train(preprocess=False), 3)["dataset"] == began


def test_without_its_cache_a_run_needs_the_files_that_it_began_with(project):
    project.train(ONE_STEP)
    shutil.rmtree(project.cache)
    add_photo(project, 99)
    with pytest.raises(UsageError, match=r"no longer holds its data.*11 samples then, 12 now"):
        project.train()
    (project.photos / "new99.png").unlink()
    assert trainer.train(project.config()).resumed_from == 1


def test_taking_in_data_keeps_the_prompts_the_validation_and_the_length(project):
    settings = ("train.epochs=1", "validation={split: 0.2, levels: 1, every: 1}")
    project.set(*settings, "sample={from_data: 2, every: 99, steps: 1}").train(ONE_STEP)
    first = recorded(project.output, 1)
    for number in range(90, 100):
        add_photo(project, number)
    second = recorded(project.train(ONE_STEP, ALLOW), 2)
    assert second["samples"] == 21
    assert second["config"]["train"]["steps"] > first["config"]["train"]["steps"]
    assert second["config"]["sample"]["pairs"] == first["config"]["sample"]["pairs"] != []
    assert second["validation"] == first["validation"] and len(first["validation"]["split"]) == 3

    for file in project.photos.glob("new*"):
        file.unlink()
    third = recorded(project.train(ONE_STEP, ALLOW), 3)
    assert (third["samples"], third["config"]["train"]["steps"]) == (11, second["config"]["train"]["steps"])
    assert len({line["test"] for line in metrics(project.output, "validation.jsonl")}) == 1


def test_an_upgrade_of_a_shipped_config_changes_no_run_that_has_begun(project, release, caplog):
    caplog.set_level(logging.INFO)
    unbroken = project.train(into="unbroken")
    release()
    train("shipped.yaml", ONE_STEP)
    changed = {"batch_size": 1, "epochs": 9, "log_every": 1, "gradient_checkpointing": False}
    data = {"resolution": 24, "bucket_step": 8, "flip": True, "sources": [{"path": str(project.photos), "weight": 2}]}
    release(lora={"rank": 4}, optimizer={"lr": 0.5}, train=changed, data=data, seed=5)
    train("shipped.yaml", ONE_STEP)
    assert "optimizer.lr 0.001 (not 0.5)" in caplog.text
    assert train("shipped.yaml").step == 3
    assert_identical_runs(project.output, unbroken, 3)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("way", ["--set", "extends", "edit", "another"])
def test_the_user_can_ask_for_a_shipped_value(project, release, way):
    file = release(optimizer={"lr": 0.001})
    faster = {"optimizer": {"lr": 0.002}}
    train("shipped.yaml", ONE_STEP)
    name = "shipped.yaml"
    overrides = []
    if way == "--set":
        release(**faster)
        overrides = ["optimizer.lr=0.002"]
    elif way == "extends":
        (name := project.folder / "mine.yaml").write_text(yaml.safe_dump({"extends": "shipped.yaml"} | faster))
    elif way == "edit":
        file.write_text(file.read_text().replace("lr: 0.001", "lr: 0.002"))
    else:
        name = release("other.yaml", **faster)
    train(name, ONE_STEP, *overrides)
    assert [line["lr"] for line in metrics(project.output)] == [0.001, 0.002]


def test_a_key_that_the_user_no_longer_sets_returns_to_its_default(project):
    project.train(ONE_STEP, "captions.dropout=0.5")
    assert recorded(project.train(ONE_STEP), 2)["config"]["captions"]["dropout"] == 0


def test_another_scheduler_or_live_text_encoder_is_refused_and_one_that_is_cached_is_not(project):
    model, use_that_model = project.own_model()
    project.set(use_that_model)
    project.train(ONE_STEP)
    project.train(ONE_STEP, "cache.captions=false", into="live")
    nudge_weights(model / "text_encoder")
    assert saved_steps(project.train(ONE_STEP)) == [1, 2]
    with pytest.raises(UsageError, match="is not the one that it began with"):
        project.train("cache.captions=false", into="live")

    file = model / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"beta_end": 0.5}))
    with pytest.raises(UsageError, match="the scheduler's config"):
        project.train()


def test_no_new_run_begins_on_captions_that_a_release_encoded_wrongly(project, monkeypatch):
    project.train(ONE_STEP)
    monkeypatch.setattr(type(open_family(project.config()).text), "version", 2)
    with pytest.raises(UsageError, match="a release that encoded the text wrongly"):
        project.train(into="new", preprocess=False)
    assert trainer.train(project.config()).preprocess.captions_encoded == 0


def test_a_run_stays_on_its_commit_when_the_hubs_model_changes(project, monkeypatch):
    model, _ = project.own_model()
    project.set("model.path=someone/model")
    with Hub({"someone/model": model}, project.folder / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        project.train(ONE_STEP)
        nudge_weights(model / "unet")
        project.train(ONE_STEP)
        assert trainer.export_checkpoint(project.config())
        project.train(ONE_STEP, into="new")
    began_with = recorded(project.output, 1)["denoiser"]
    assert recorded(project.output, 2)["denoiser"] == began_with
    assert recorded(project.folder / "new", 1)["denoiser"] != began_with, "a new run takes the new commit"


def test_an_extension_names_its_real_rates_and_can_begin_a_new_schedule(project, caplog):
    project.set("optimizer.warmup_steps=0").train()
    longer = ("train.steps=5", "optimizer.lr=0.004")
    shutil.copytree(project.output, project.folder / "stretched")
    first, last = (line["lr"] for line in metrics(project.train(*longer, into="stretched"))[3:])
    assert f"Steps 4 to 5 train at rates from {first:.3g} to {last:.3g}" in caplog.text and first < 0.002
    assert "--set optimizer.schedule_start=3" in caplog.text

    with pytest.raises(UsageError, match="Set it to 3"):
        project.train(*longer, "optimizer.schedule_start=4")
    anew = metrics(project.train(*longer, "optimizer.schedule_start=3"))
    assert [line["lr"] for line in anew[3:]] == pytest.approx([0.004, 0.002])


def test_pruning_keeps_the_data_of_a_run_that_was_renamed(project):
    renamed = project.train(ONE_STEP).rename(project.folder / "renamed")
    add_photo(project, 99)
    project.train(ONE_STEP)
    prune_cache(project.config(), forget=(), min_age_hours=0, dry_run=False)
    assert recorded(project.train(into=renamed.name), 3)["samples"] == 11


def test_a_batch_of_billions_is_refused(project):
    with pytest.raises(UsageError, match=r"train\.global_batch_size"):
        project.config("train.global_batch_size=2000000000")


@pytest.mark.parametrize(("family", "sampling"), [("sd1", "importance"), ("flux1-dev", "stratified")])
def test_timesteps_are_drawn_as_measures_best(family_project, family, sampling):
    output = family_project(family).train("timesteps={}", "train.steps=1", "train.global_batch_size=2")
    assert recorded(output, 1)["config"]["timesteps"]["sampling"] == sampling
