"""Distilled models: how they are recognised and sampled, and the frozen adapter that they are trained with."""

import json
import logging

import pytest
import torch
from safetensors.torch import save_file

import trainer
from tests.faults import AND
from tests.models import stock
from tests.processes import run_ranks
from tests.projects import (
    assert_identical_runs,
    assert_same_training,
    edit_weights,
    metrics,
    pixels,
    rarely,
    resumed_copy,
    sets,
)
from trainer.commands.plan import forecast
from trainer.families import open_family
from trainer.methods.lora.layers import denoiser_layers

SCHEDULER, INDEX = "scheduler/scheduler_config.json", "model_index.json"
SHORT = ("train.steps=2", "train.global_batch_size=4", "optimizer={lr: 0.01, eps: 1.0e-4}", "checkpoint.every=1")
SAMPLES = "sample={prompts: [a dog], steps: 2, every: 2}"
TURBO = {SCHEDULER: {"shift": 3}}
SDXL_TURBO = {
    INDEX: {"scheduler": ["diffusers", "EulerAncestralDiscreteScheduler"]},
    SCHEDULER: {"timestep_spacing": "trailing"},
}


def variant(project, folder, changes):
    model, override = project.own_model(folder)
    for file, values in changes.items():
        (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | values))
    return model, override


def training_adapter(project, seed=0):
    """A LoRA of every layer, and the override that selects it."""
    torch.manual_seed(seed)
    lora = {
        layer: (torch.randn(2, *columns) / 10, torch.randn(rows, 2, *[1] * (len(columns) - 1)) / 10)
        for layer, (rows, *columns) in denoiser_layers(open_family(project.config())).items()
    }
    tensors = {f"diffusion_model.{n}.lora_{x}.weight": m for n in lora for x, m in zip("AB", lora[n], strict=True)}
    save_file(tensors, file := project.folder / "adapter.safetensors")
    return lora, f"model.training_adapter={file}"


@pytest.mark.parametrize(
    ("name", "folder", "changes", "setting", "steps"),
    [
        ("z-image", "z", {}, "auto", None),
        ("z-image", "z", TURBO, "auto", 8),
        ("z-image", "z", TURBO, "false", None),
        ("z-image", "z", {}, "true", 8),
        ("z-image", "Z-Image-De-Turbo", TURBO, "auto", None),
        ("flux1-schnell", "f", {}, "auto", 4),
        ("flux1-dev", "f", {}, "auto", None),
        ("flux2-klein", "k", {INDEX: {"is_distilled": True}}, "auto", 4),
        ("flux2-klein", "k", {}, "auto", None),
        ("sdxl", "x", SDXL_TURBO, "auto", 4),
        ("sdxl", "x", {SCHEDULER: {"timestep_spacing": "trailing"}}, "auto", None),
        ("sdxl", "juggernautXL_v9Lightning", {}, "auto", 4),
        ("sdxl", "HyperRealism-turbocharger", {}, "auto", None),
        ("sd1", "s", {INDEX: {"scheduler": ["diffusers", "LCMScheduler"]}}, "auto", 4),
        ("sd3", "stable-diffusion-3.5-large-turbo", {}, "auto", 4),
    ],
)
def test_a_distilled_model_is_known_by_its_configs_or_name(family_project, name, folder, changes, setting, steps):
    _, override = variant(project := family_project(name), folder, changes)
    few = open_family(project.config(override, f"model.distilled={setting}")).distilled
    assert (few and few.steps) == steps


@pytest.mark.parametrize(
    ("name", "folder", "changes", "setting", "stock_settings"),
    [
        ("z-image", "z", TURBO, "seed=0", {"num_inference_steps": 8, "guidance_scale": 0}),
        ("z-image", "z", TURBO, "sample={steps: 2, guidance: 3}", {"num_inference_steps": 2, "guidance_scale": 3}),
        ("sd1", "sd-turbo", {}, "seed=0", {"num_inference_steps": 4, "guidance_scale": 0}),
        rarely("flux1-schnell", "f", {}, "seed=0", {"num_inference_steps": 4}),
        rarely("flux2-klein", "k", {}, "model.distilled=true", {"num_inference_steps": 4, "guidance_scale": 1}),
        rarely("qwen-image", "Qwen-Lightning", {}, "seed=0", {"num_inference_steps": 8, "true_cfg_scale": 1}),
    ],
)
def test_it_is_sampled_at_its_own_settings(family_project, name, folder, changes, setting, stock_settings):
    model, override = variant(project := family_project(name), folder, changes)
    (image,) = trainer.sample(project.config(override, setting), ["a dog"], checkpoint="base").images
    pipeline, noise = stock(model), torch.Generator().manual_seed(0)
    if name == "sd1":
        pipeline.scheduler.register_to_config(timestep_spacing="trailing")
    expected = pipeline(prompt="a dog", height=32, width=32, generator=noise, output_type="np", **stock_settings).images
    assert (pixels(image.file) - torch.tensor(expected[0])).abs().max() < 1 / 255


def test_training_it_without_an_adapter_gets_one_warning(family_project, caplog):
    _, override = variant(project := family_project("z-image"), "z", TURBO)
    project.train(override, "train.steps=1", "train.global_batch_size=2")
    (warning,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING and "distil" in r.getMessage())
    assert all(words in warning for words in ("model.training_adapter", "8 steps", "model.distilled to false"))
    assert "sample it in 8 steps without guidance" in (project.output / "export/README.md").read_text()


@pytest.mark.parametrize(("name", "method"), [("z-image", "lora"), rarely("sd1", "lora"), rarely("z-image", "full")])
def test_the_adapter_acts_in_training_and_not_in_samples_or_exports(family_project, name, method):
    project = family_project(name)
    (lora, adapter), (model, merged) = training_adapter(project), project.own_model()

    def merge(weights):
        for layer, (down, up) in lora.items():
            weights[f"{layer}.weight"] += (up.flatten(1) @ down.flatten(1)).view_as(weights[f"{layer}.weight"])

    edit_weights(model / open_family(project.config()).denoiser, merge)
    settings = (*SHORT, f"method={method}", "optimizer.weight_decay=0", "train.gradient_checkpointing=true")
    output = project.train(*settings, adapter, SAMPLES, "export.merged=true")
    losses = [[line["loss"] for line in metrics(run)] for run in (output, project.train(*settings, merged, into="m"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    for step, checkpoint in ((0, "base"), (2, output / "export/pipeline")):
        (image,) = trainer.sample(project.config(SAMPLES), checkpoint=checkpoint).images
        assert (pixels(image.file) - pixels(next(output.glob(f"samples/step-{step}/*")))).abs().max() < 1.5 / 255


def test_a_resume_needs_the_same_adapter_wherever_it_lies(family_project):
    _, adapter = training_adapter(project := family_project("z-image"))
    whole = project.train(*SHORT, adapter)
    moved = (project.folder / "adapter.safetensors").rename(project.folder / "moved.safetensors")
    resumed, _ = resumed_copy(whole, 1), training_adapter(project, seed=1)
    for other in ((adapter,), ()):
        with pytest.raises(trainer.UsageError, match=r"model\.training_adapter has changed from the file then at"):
            project.train(*SHORT, *other, into=resumed.name)
    assert_identical_runs(project.train(*SHORT, f"model.training_adapter={moved}", into=resumed.name), whole, 2)


def test_the_estimate_counts_the_adapter_whole_on_every_rank(family_project):
    lora, adapter = training_adapter(project := family_project("z-image"))
    configs = (project.config("distributed.strategy=fsdp2", "train.precision=bf16", *more) for more in ([], [adapter]))
    without, with_adapter = (forecast(config, 2).memory.peak_bytes for config in configs)
    assert with_adapter - without == sum(2 * matrix.numel() for pair in lora.values() for matrix in pair)


@pytest.mark.exhaustive
def test_sharded_ranks_train_and_sample_with_the_adapter_as_one_process_does(family_project):
    _, adapter = training_adapter(project := family_project("z-image"))
    settings, commands = (*SHORT, adapter, SAMPLES, "sample.steps=1"), []
    alone = {method: project.train(*settings, f"method={method}", into=method) for method in ("lora", "full")}
    runs = {"zero3": "lora", "fsdp2": "full"}
    for strategy, method in runs.items():
        where = (f"output_dir={project.folder / strategy}", f"distributed.strategy={strategy}", f"method={method}")
        commands += [AND, "run", "--config", project.file, *sets(*settings, *where)]
    run_ranks(project.file, "--phase", "check", *commands, ranks=2)
    for strategy, method in runs.items():
        assert_same_training(project.folder / strategy, alone[method], 2)
        ours, theirs = (next(run.glob("samples/step-2/*")) for run in (project.folder / strategy, alone[method]))
        assert (pixels(ours) - pixels(theirs)).abs().max() < 1.5 / 255


@pytest.mark.exhaustive
def test_the_adapter_acts_in_compiled_blocks(family_project, monkeypatch):
    _, adapter = training_adapter(project := family_project("flux1-schnell"))
    settings, compile_block = (*SHORT, adapter, SAMPLES, "data.max_aspect_ratio=1", "cache.name=square"), torch.compile
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda forward, **options: compile_block(forward, backend=backend, **options))
    assert_same_training(project.train(*settings, "train.compile=true"), project.train(*settings, into="eager"), 2)
    assert graphs
