"""Validation, samples and snapshots in mid-run."""

import shutil
import signal

import pytest
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file

import trainer
from tests.models import stock
from tests.processes import run_ranks
from tests.projects import assert_identical_runs, metrics, photo, pixels, rarely, saved, saved_steps, sets
from trainer.base import activity

CALLBACKS = (
    "validation={split: 0.2, every: 1}",
    "sample={prompts: [a dog, a cat], steps: 2, every: 2}",
    "export.every=2",
)
SHORT = ("train.steps=3", "train.global_batch_size=2", "optimizer={lr: 0.01}")
LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture
def validated(seams):
    seen = []
    seams.on_batch(lambda _, batch: seen.append(batch), during="validating")
    return seen


def sources(project, batches):
    names = project.manifest().table("texts")["source"].to_pylist()
    return {names[sample].rpartition("/")[2] for batch in batches for sample in batch.micro_batch.samples}


def test_the_validation_loss_is_that_of_held_out_images_at_fixed_timesteps(family_project, passes, validated):
    project = family_project("sd1")
    project.train("train.epochs=1", "validation={split: 0.2, levels: 4, every: 9}", "captions.dropout=1")
    held, trained = sources(project, validated), sources(project, [batch for _, batch in passes])
    assert (len(held), len(trained), held & trained) == (3, 8, set())

    before, after = validated[: len(validated) // 2], validated[len(validated) // 2 :]
    assert all(torch.equal(first.noisy, second.noisy) for first, second in zip(before, after, strict=True))
    assert torch.cat([batch.timesteps for batch in before]).tolist() == [125, 375, 625, 875] * 3
    pipeline, captions = stock(project.model), project.manifest().table("texts")["captions"].to_pylist()
    for line, batches in zip(metrics(project.output, "validation.jsonl"), (before, after), strict=True):
        if line["step"]:
            pipeline.load_lora_weights(project.output / "export", weight_name=LORA)
        errors = []
        for batch in batches:
            text, _ = pipeline.encode_prompt(
                [captions[sample][0] for sample in batch.micro_batch.samples], "cpu", 1, False
            )
            errors += (pipeline.unet(batch.noisy, batch.timesteps, text).sample - batch.target).square().mean((1, 2, 3))
        assert line["loss"] == pytest.approx(torch.stack(errors).mean().item(), rel=1e-5)


def test_an_image_is_held_out_with_its_copies_and_sizes_and_never_one_for_regularisation(project, passes, validated):
    photos, others = project.empty_photos(), project.folder / "others"
    others.mkdir()
    for number in range(4):
        photo(number % 2).save(photos / f"{number % 2}-{number}.png")
    for number in range(8):
        photo(10 + number).save(others / f"class-{number}.png")
    settings = ("train.epochs=1", "data.extra_resolutions=[24]", "captions.trigger=sks", "validation.levels=1")
    settings += (f"data.sources.1={{path: {others}, regularisation: true, caption: a dog, share: 0.8}}",)
    project.train(*settings, "validation.split=0.01")
    held, trained = sources(project, validated), sources(project, [batch for _, batch in passes])
    assert held in ({"0-0.png", "0-2.png"}, {"1-1.png", "1-3.png"}) and (len(trained), held & trained) == (10, set())
    for file in photos.glob("1-*"):
        file.unlink()
    with pytest.raises(trainer.UsageError, match=r"validation\.split leaves no image"):
        project.train(*settings, "validation.split=0.5", into="none-left")


def test_the_best_checkpoint_is_kept_through_a_resume_and_can_be_exported(family_project, seams):
    project, losses, now = family_project("sd1"), {0: 0.7, 3: 0.5}, []

    def planted_loss(compute, *_):
        return 0 * compute() + losses.get(now[-1], 1) if activity.current().name == "validating" else compute()

    seams.on_phase("validating", lambda: now.append(activity.step() or 0))
    seams.around_loss(planted_loss)
    settings = (*SHORT, "validation={split: 0.01, levels: 1, every: 1}", "checkpoint={every: 2, keep: 1}")
    for steps, kept in ((4, [3, 4]), (6, [3, 4, 6])):  # each finished run's last checkpoint stays too
        project.train(*settings, f"train.steps={steps}")
        assert saved_steps(project.output) == kept
    assert now == list(range(7))
    file, _ = trainer.export_checkpoint(project.config(), checkpoint="best")
    down = {name: tensor for name, tensor in saved(project.output, 3).items() if "lora_A" in name}
    torch.testing.assert_close({name: load_file(file)[name] for name in down}, down, rtol=0, atol=0)

    project.train(*settings, "train.steps=8", "validation.levels=2")  # another test, with a best of its own
    assert saved_steps(project.output) == [4, 6, 7, 8]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("sdxl", "sample.negative_prompt=blurry"),
        ("flux1-dev", "method=full export.every=null"),
        ("qwen-image", "seed=1"),
        *(rarely(name, "train.precision=bf16") for name in ("sd3", "flux2-dev", "z-image")),
    ],
)
def test_callbacks_change_nothing_and_show_what_the_checkpoint_generates(quick_project, phases, name, more):
    project, settings = quick_project(name), (*SHORT, *CALLBACKS, *more.split(), "cache.name=callbacks")
    project.preprocess(*settings)
    phases.clear()
    project.train(*settings, preprocess=False)
    assert "loading vae" in phases and "loading text_encoder" not in phases
    unseen = ("validation.every=99", "sample.every=null", "export.every=null")
    assert_identical_runs(project.output, project.train(*settings, *unseen, into="unseen"), 3)

    assert sorted(path.name for path in project.output.glob("samples/step-*")) == ["step-0", "step-2", "step-3"]
    for step, checkpoint in ((0, "base"), (2, 2)):
        for image in trainer.sample(
            project.config(*settings), checkpoint=checkpoint, out=project.folder / str(step)
        ).images:
            during = project.output / f"samples/step-{step}" / image.file.rpartition("/")[2]
            assert (pixels(during) - pixels(image.file)).abs().mean() < (0.02 if "bf16" in more else 1e-4)
    assert not torch.equal(pixels(during), pixels(project.output / "samples/step-0" / during.name))
    if "full" not in more:
        file, _ = trainer.export_checkpoint(project.config(*settings), checkpoint=2, out=project.folder / "now")
        assert (project.output / "export/step-2" / LORA).read_bytes() == (project.folder / file).read_bytes()


def test_prompts_that_the_cache_lacks_are_encoded_and_a_wrong_size_is_refused_first(project, caplog):
    with pytest.raises(trainer.UsageError, match=r"sample\.width"):
        project.train(*CALLBACKS, "sample.width=33")
    assert not project.cache.exists()
    project.preprocess()
    project.train(*SHORT, *CALLBACKS, "train.steps=1", preprocess=False)
    assert "lacks these sample prompts" in caplog.text
    assert len(list(project.output.glob("samples/step-*/*.png"))) == 4


def test_samples_that_run_out_of_memory_lose_nothing_even_at_the_last_step(family_project, seams):
    project, calls = family_project("sd1"), iter([False, True, False, True, False])

    def generate(original, *args, **kwargs):
        return torch.empty(1 << 60) if next(calls) else original(*args, **kwargs)

    seams.wrap(StableDiffusionPipeline, "__call__", generate)
    settings = (*SHORT, *CALLBACKS, "sample.prompts=[a dog]", "checkpoint.every=9", "validation.every=2")
    for step in (2, 3):  # the first is saved only as the best
        with pytest.raises(trainer.RunError, match=r"Out of memory while sampling.*sample\.height"):
            project.train(*settings)
        assert (project.output / f"checkpoints/step-{step}").exists()
    project.train(*settings)
    assert [line["step"] for line in metrics(project.output, "samples/index.jsonl")] == [0, 2, 3]


@pytest.mark.exhaustive
def test_a_signal_cuts_a_callback_short_and_the_resume_makes_up_for_it(project):
    settings = sets(*SHORT, *CALLBACKS, "checkpoint.every=9", "validation.split=0", "sample.steps=3")
    run_ranks(project.file, *settings, ranks=2, fault="terminate_in_sampling:1:4", status=128 + signal.SIGTERM)
    assert [path.name for path in project.output.glob("checkpoints/*")] == ["step-2"]
    assert [path.name for path in project.output.glob("samples/step-*")] == ["step-0"]
    shutil.rmtree(project.output / "export")
    project.train(*settings[1::2])
    assert [line["step"] for line in metrics(project.output, "samples/index.jsonl")] == [0, 2, 3]
    assert (project.output / "export/step-2" / LORA).exists()
