"""What is done for speed gives the plain path's result. How much it gains is for tools/benchmark to say."""

import copy
import re

import peft
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock

from tests.processes import launch, run_ranks
from tests.projects import assert_identical_runs, assert_same_training, metrics, resumed_copy, sets
from tools.benchmark.counting import count_events
from trainer import UsageError
from trainer.methods.lora.projections import fuse_projections
from trainer.methods.lora.switch import ADAPTER

SHORT = ("train.steps=2", "train.global_batch_size=4", "checkpoint.every=1", "optimizer.eps=1e-4")


@pytest.mark.parametrize("targets", [["to_q", "to_k", "to_v", "to_out.0", "net.2"], ["to_k", "to_v"], ["to_q", "to_v"]])
def test_fused_projections_equal_pefts_in_fewer_calls(targets):
    torch.manual_seed(0)
    plain = BasicTransformerBlock(16, 2, 8, cross_attention_dim=16).requires_grad_(False)
    settings = {"rank_pattern": {"to_v": 3}, "alpha_pattern": {"to_v": 1}, "init_lora_weights": False}
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=targets, **settings), plain, ADAPTER)
    fuse_projections(fused := copy.deepcopy(plain), torch.float32)
    image, text = torch.randn(2, 2, 5, 16)

    def run(block):
        inputs = image.clone().requires_grad_()
        with torch.profiler.profile() as profiler:
            (output := block(inputs, encoder_hidden_states=text)).square().sum().backward()
        gradients = {name: p.grad for name, p in block.named_parameters() if p.requires_grad}
        return (output, inputs.grad, gradients), count_events(profiler.events())["operators"]

    (ours, fewer), (theirs, more) = run(fused), run(plain)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert fewer < more


def test_gradients_are_exchanged_once_a_step_however_many_micro_batches_it_has(project):
    job = run_ranks(project.file, *sets("train.steps=3"), ranks=2, fault="count_exchanges:0:0 count_exchanges:1:0")
    assert "not in its bucket" not in job.log
    assert [line[-1] for line in job.log.splitlines() if line.startswith("exchange in step")] == ["1", "2", "3"]


@pytest.mark.exhaustive
def test_the_engine_for_cuda_graphs_equals_ddp(project):
    settings, fault = (*SHORT, "method=full", "train.global_batch_size=8"), "flat_engine:0:0 flat_engine:1:0"
    run_ranks(project.file, *sets(*settings), ranks=2, fault=fault)
    assert_same_training(project.output, project.train(*settings, into="alone"), 2)


@pytest.mark.exhaustive
def test_a_run_imports_no_quantiser_that_it_does_not_use(project):
    settings, env = sets("train.steps=1", "train.quantise=nf4"), {"PYTHONPROFILEIMPORTTIME": "1"}
    log = launch(project.file, *settings, launcher="python", env=env).log
    assert set(re.findall(r"\| +(bitsandbytes|torchao)\.", log)) == {"bitsandbytes"}
    assert "kernels-community" not in log, "bitsandbytes has turned to the hub"


def test_kernels_are_chosen_for_the_run_alone(project, seams):
    seen = []

    def observe(compute, denoiser, _):
        with torch.profiler.profile() as profiler:
            loss = compute()
        is_math = any(event.name == "aten::_scaled_dot_product_attention_math" for event in profiler.events())
        is_channels_last = denoiser.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
        seen.append((is_math, torch.are_deterministic_algorithms_enabled(), is_channels_last))
        return loss

    seams.around_loss(observe)
    chosen = project.train(*SHORT, "train.attention=math", "train.deterministic=true")
    assert_same_training(chosen, project.train(*SHORT, into="plain"), 2)
    assert seen == [(True, True, True)] * 5 + [(False, False, True)] * 5


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "method"), [("sdxl", "lora"), ("flux1-dev", "full")])
def test_fp8_matmuls_are_close_and_resume_exactly(quick_project, name, method):
    project, settings = quick_project(name), (*SHORT, f"method={method}", "train.precision=bf16")
    plain, narrow = project.train(*settings, into="plain"), project.train(*settings, "train.fp8_products=true")
    for ours, theirs in zip(metrics(narrow), metrics(plain), strict=True):
        assert ours["grad_norm"] != theirs["grad_norm"]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=0.05)
    assert_identical_runs(narrow, project.train(*settings, "train.fp8_products=true", into=resumed_copy(narrow, 1)), 2)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("sdxl", "train.cuda_graphs=true", "cuda_graphs needs a GPU"),
        ("sdxl", "train.attention=cudnn", "attention cudnn needs a GPU"),
        ("sdxl", "train.attention=cudnn train.deterministic=true", "which the attention cudnn is not"),
        ("qwen-image", "train.cuda_graphs=true", "captions of one length"),
        ("sdxl", "train.cuda_graphs=true lora.text_encoder=true", "not work together with lora.text_encoder"),
        (
            "sdxl",
            "train.cuda_graphs=true train.offload_blocks=1",
            "cuda_graphs does not work together with train.offload_blocks",
        ),
        (
            "sdxl",
            "train.quantise=nf4 method=full",
            "quantise is for training lora or lokr or loha or controlnet, not full",
        ),
        ("sdxl", "train.quantise=int8 distributed.strategy=zero3", "needs the strategy ddp or fsdp2, not zero3"),
        ("sdxl", "train.stochastic_rounding=true", "is for training full or controlnet, not lora"),
        ("sdxl", "train.stochastic_rounding=true method=full train.precision=fp16", "needs the precision bf16"),
        ("sdxl", "train.stochastic_rounding=true method=full optimizer.name=adafactor", "other than adamw"),
        ("sdxl", "train.gradient_checkpointing=1.5", "a share between 0 and 1"),
    ],
)
def test_what_cannot_work_is_refused_before_any_encoding(family_project, name, settings, words):
    project = family_project(name)
    with pytest.raises(UsageError, match=words):
        project.train(*settings.split(), "cache.path=")
    assert not list(project.output.glob("cache/shards/*"))
