"""Every family sharded, and compiled."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.processes import train_in_turn
from tests.projects import assert_same_training, metrics, pixels
from trainer.base import activity

# Each family meets each way of sharding and each method, and zero3 and fsdp2 meet both methods.
RUNS = (
    [("full", "ddp"), ("lora", "zero1"), ("lora", "zero3"), ("full", "fsdp2")],
    [("full", "ddp"), ("lora", "zero2"), ("full", "zero3"), ("lora", "fsdp2")],
)
FAMILIES = ["flux1-dev", "flux2-dev", "qwen-image", "sd1", "sd3", "z-image"]
FAMILIES += ["kontext", "klein-edit", "qwen-edit-2511"]  # whose references have mixed shapes
FAMILIES += ["wan21", "wan21-i2v", "wan22-i2v-low", "wan5b-i2v"]
FAMILIES += ["anima", "chroma", "krea2"]
SHORT = (
    "train.steps=2",
    "checkpoint.every=1",
    "optimizer.eps=1e-4",
    "optimizer.warmup_steps=0",
    "lora.ranks={to_q: 3}",
    "report.html=false",
)


def lora_keys(output):
    return {(file.name, key) for file in output.glob("export/*.safetensors") for key in load_file(file)}


# SDXL has tests/test_strategies.py, and klein the denoiser of FLUX.2-dev.
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_two_ranks_end_with_one_processs_weights_and_keys(quick_project, name):
    project = quick_project(name)
    (deepspeed_config := project.folder / "tiny.json").write_text(
        json.dumps({"zero_optimization": {"stage3_param_persistence_threshold": 0}})
    )
    alone = {method: project.train(*SHORT, f"method={method}", into=method) for method in ("lora", "full")}
    runs = {project.folder / "-".join(run): run for run in RUNS[FAMILIES.index(name) % 2]}
    jobs = []
    for number, (output, (method, strategy)) in enumerate(runs.items()):
        overrides = (
            f"method={method}",
            f"train.gradient_checkpointing={number % 2}",
            f"distributed.strategy={strategy}",
            f"distributed.deepspeed_config={deepspeed_config}",
            f"output_dir={output}",
            "checkpoint.every=2",
        )
        jobs.append((project.file, (*SHORT, *overrides)))
    train_in_turn(jobs)
    for output, (method, _) in runs.items():
        assert_same_training(output, alone[method], 2)
        assert lora_keys(output) == lora_keys(alone[method])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "strategies"),
    [
        ("sd1-controlnet", ("ddp", "zero3", "zero1")),
        ("sdxl-controlnet", ("fsdp2", "zero2")),
        ("flux1-dev-controlnet", ("ddp", "zero3", "fsdp2")),
    ],
)
def test_two_ranks_train_and_sample_a_controlnet_as_one_process_does(quick_project, name, strategies):
    project = quick_project(name)
    samples = ("sample.prompts=[a]", "sample.every=2", "sample.steps=1")
    settings = (*SHORT, *samples, "train.gradient_checkpointing=0.5")
    alone = project.train(*settings)
    jobs = []
    for strategy in strategies:
        sharding = (f"distributed.strategy={strategy}", f"output_dir={project.folder / strategy}")
        jobs.append((project.file, (*settings, *sharding, "checkpoint.every=2")))
    train_in_turn(jobs)
    for output in (project.folder / strategy for strategy in strategies):
        assert_same_training(output, alone, 2)
        ours, theirs = (pixels(next(run.glob("samples/step-2/*"))) for run in (output, alone))
        assert (ours - theirs).abs().max() < 1.5 / 255


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*FAMILIES, "flux1-dev-controlnet"])
def test_blocks_compile_whole_and_before_the_first_step(quick_project, name, monkeypatch, seams):
    """Traced for real, but run without generating code, which tests/test_compile.py does."""
    project = quick_project(name)
    settings = (
        *SHORT,
        "train.steps=3",
        "train.global_batch_size=4",
        "train.gradient_checkpointing=true",
        "data.max_aspect_ratio=1",
        "data.max_skipped=0.5",  # beside a square, two references are too small for FLUX.2
        "cache.name=square",
    )

    graphs, compile_block = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    seams.around_phase(lambda phase: phase == activity.TRAINING and torch.compiler.set_stance("fail_on_recompile"))
    monkeypatch.setattr(torch, "compile", lambda forward, **options: compile_block(forward, backend=backend, **options))
    compiled, eager = project.train(*settings, "train.compile=true"), project.train(*settings, into="eager")
    assert graphs and len(metrics(compiled)) == 3
    assert_same_training(compiled, eager, 3)
    assert lora_keys(compiled) == lora_keys(eager)
