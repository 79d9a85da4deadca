"""`steadytune sample`."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from tests.faults import AND
from tests.models import BUILDERS, PLUGGED, stock
from tests.processes import run_ranks, started_ranks, steadytune
from tests.projects import edit_weights, sets
from tests.test_exports import short_captions
from trainer.families import open_family

TRAINED = ("optimizer.lr=0.05", "optimizer.warmup_steps=0", "train.steps=2", "train.global_batch_size=2")
SMALL = ("sample.steps=3", "sample.height=24", "sample.width=32", "seed=7")


def pixels(file):
    return np.asarray(Image.open(file))


def generate(project, *settings, **options):
    (image,) = trainer.sample(project.config(*SMALL, *settings), ["a photo of a dog"], **options).images
    return pixels(image.file)


def same(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= 1


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", BUILDERS)
def test_an_image_is_the_stock_pipelines_with_the_export(family_project, name):
    """With its default guidance, so that this pins the unconditional embedding too."""
    project = family_project(name)
    pipeline = stock(project.model)
    # With short captions, FLUX.2's LoRA would learn too little to change the picture.
    captions = () if name.startswith("flux2") else short_captions(name)
    export = project.train(*TRAINED, *captions) / "export"
    pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
    settings = {"height": 24, "width": 32, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(7)}
    negative = {"negative_prompt": " "} if name == "qwen-image" else {}
    expected = pipeline(prompt="a photo of a dog", **settings, **negative).images[0]
    assert same(generate(project), expected)
    assert not same(generate(project, checkpoint="base"), expected)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_checkpoint_and_each_of_its_exports_generate_the_same(family_project, method):
    project = family_project("sd1")
    whole = ("export={merged: true, single_file: true}", "model.prediction_type=v_prediction", "optimizer.lr=0.02")
    export = project.train(*TRAINED, *whole, f"method={method}", "checkpoint.every=1") / "export"
    newest = generate(project)
    for named in (2, project.output / "checkpoints/step-2", export / "pipeline", export / "model.safetensors"):
        assert same(generate(project, checkpoint=named), newest), named
    for file in export.glob("*lora*"):
        assert same(generate(project, whole[1], checkpoint=file), newest)
    assert not same(generate(project, checkpoint=1), newest)
    for setting in ("sample.negative_prompt=a cat", "sample.guidance=2", "sample.steps=2", "seed=8"):
        assert not same(generate(project, setting), newest), setting


@pytest.mark.exhaustive
def test_two_ranks_generate_what_one_does_by_prompts_or_by_ulysses(family_project):
    """Only the first rank sees the checkpoint. Qwen's captions need not divide by two."""
    alone, commands = {}, {0: [], 1: []}
    for name, parallel in (
        ("flux1-dev", "prompts"),
        ("flux1-dev", "ulysses"),
        ("flux2-klein", "ulysses"),
        ("qwen-image", "ulysses"),
    ):
        project = family_project(name)
        method = "full" if parallel == "prompts" else "lora"
        project.train(*TRAINED, *short_captions(name), f"method={method}", "optimizer.lr=0.02")
        settings = (*SMALL, "sample.prompts=[a dog, a cat, a photo]", f"sample.parallel={parallel}")
        alone[project.folder / "two"] = trainer.sample(project.config(*settings)).images
        for rank, command in commands.items():
            command += [AND, "sample", "--config", project.file, "--out", project.folder / "two"]
            command += sets(*settings, f"output_dir={project.output if rank == 0 else 'nowhere'}")
    with started_ranks(project.file, "--phase", "check", ranks=2, of_rank=commands) as jobs:
        for job in jobs:
            job.finish()
    for folder, images in alone.items():
        assert sorted(file.name for file in folder.iterdir()) == [Path(image.file).name for image in images]
        assert all(same(pixels(image.file), pixels(folder / Path(image.file).name)) for image in images)
        assert not same(pixels(images[0].file), pixels(images[1].file))


@pytest.mark.exhaustive
def test_a_rank_that_sticks_in_a_shared_image_is_named(family_project):
    project = family_project("flux1-schnell")
    settings = sets(
        *SMALL, "sample.parallel=ulysses", "distributed.stall_timeout=10", "distributed.heartbeat_timeout=4"
    )
    arguments = ("--prompt", "a dog", "--checkpoint", "base", *settings)
    run_ranks(project.file, *arguments, verb="sample", ranks=2, fault="sleep_in_sampling:1:2", status=1)
    (culprit,) = json.loads((project.output / "incident.json").read_text())["culprits"]
    assert (culprit["rank"], culprit["phase"]) == (1, "sampling")


def test_prompts_come_from_a_file_as_people_save_it_and_stay_text(family_project):
    project = family_project("flux1-schnell")
    prompts = ["une théière, bleue", "../../$(a) <b>", "猫", "!!"]
    file = project.folder / "prompts.txt"
    file.write_bytes(("# for later\r\n\r\n" + "\r\n".join(prompts[1:]) + " ").encode("utf-16"))
    arguments = ("--prompt", prompts[0], "--prompts", file, "--checkpoint", "base", *sets("sample.images=2"), "--json")
    images = steadytune("sample", "--config", project.file, *arguments).result["images"]
    assert [(image["prompt"], image["seed"]) for image in images] == [(p, seed) for p in prompts for seed in (0, 1)]
    assert sorted(project.output.glob("samples/base/*")) == [Path(image["file"]) for image in images]
    assert [Image.open(image["file"]).text["prompt"] for image in images[::2]] == prompts


def test_an_image_that_overflows_is_an_error_and_not_a_black_picture(family_project):
    project = family_project("sd1")
    model, override = project.own_model()
    edit_weights(model / "unet", lambda tensors: tensors["conv_in.weight"].mul_(1e6))
    with pytest.raises(trainer.RunError, match="not finite in fp16"):
        generate(project, override, "train.precision=fp16", checkpoint="base")


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        ("sd1", "sample.prompts=[]", "--prompt"),
        ("sd1", "sample.width=30", r"sample\.width is 30.*multiple of 8"),
        ("sd1", "sample.parallel=ulysses", "cannot split a UNet2DConditionModel"),
        ("flux1-dev", "sample.parallel=ring", "only for GPUs"),
        ("flux1-dev", "sample.negative_prompt=blur", "takes no negative prompt"),
    ],
)
def test_what_cannot_be_generated_is_refused(family_project, name, setting, words):
    config = family_project(name).config("sample.prompts=[a]", setting)
    with pytest.raises(trainer.UsageError, match=words):
        trainer.sample(config, checkpoint="base")


@pytest.mark.parametrize(
    ("name", "scheduler", "options"),
    [
        ("sdxl", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("sd2", "EulerAncestralDiscreteScheduler", {}),
        (
            "sd3",
            "UniPCMultistepScheduler",
            {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3},
        ),
    ],
)
def test_another_scheduler_gives_the_stock_pipelines_image_with_it(family_project, name, scheduler, options):
    project, pipeline = family_project(name), stock(family_project(name).model)
    pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config, **options)
    settings = {"height": 24, "width": 32, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(7)}
    own = (f"sample.scheduler={scheduler}", f"sample.karras_sigmas={'use_karras_sigmas' in options}")
    image = generate(project, *own, checkpoint="base")
    assert same(image, pipeline(prompt="a photo of a dog", **settings).images[0])
    assert not same(image, generate(project, checkpoint="base"))
    with pytest.raises(trainer.UsageError, match="cannot use"):
        generate(project, "sample.scheduler=AutoencoderKL", checkpoint="base")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sd1", "sd3", "flux1-dev", "flux2-klein", "qwen-image", "z-image", "wan21", *PLUGGED])
def test_every_scheduler_that_a_family_offers_runs(family_project, name):
    project = family_project(name).set("sample={steps: 3, height: 32, width: 32, prompts: [a]}")
    schedulers = open_family(project.config()).schedulers
    results = (trainer.sample(project.config(f"sample.scheduler={own}"), checkpoint="base") for own in schedulers)
    assert len({result.images[0].file for result in results}) > len(schedulers) / 2
