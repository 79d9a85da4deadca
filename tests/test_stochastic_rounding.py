"""Full fine-tuning in bf16."""

import math

import pytest
import torch

from tests.processes import run_ranks
from tests.projects import assert_identical_runs, distance, metrics, resumed_copy, saved, sets
from trainer.model.stochastic_rounding import RoundingAdamW, round_stochastically

ROUNDING = ("method=full", "train.stochastic_rounding=true", "train.steps=3", "train.global_batch_size=4")
ADAM = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


@pytest.mark.parametrize("value", [1 + 2**-10, -3.1415, 1e-30, 255.9])
def test_rounding_gives_a_neighbour_and_is_right_on_average(value):
    rounded = round_stochastically(torch.full((200_000,), value), torch.Generator().manual_seed(0)).double()
    low, high = rounded.unique().tolist()
    assert low < value < high and high - low <= abs(value) / 128
    assert abs(rounded.mean() - value) < 0.005 * (high - low)


def test_what_bf16_holds_is_left_alone():
    values = torch.tensor([0.0, -0.0, 1.5, -1e30, math.inf]).bfloat16().repeat(10_000)
    assert torch.equal(round_stochastically(values.float(), torch.Generator().manual_seed(0)), values)


def test_updates_too_small_for_bf16_add_up_as_in_fp32(seams):
    seams.set_internal("rounding chunk weights", 30_000)
    kinds = {
        "fp32": (torch.float32, lambda weights: torch.optim.AdamW(weights, **ADAM)),
        "nearest": (torch.bfloat16, lambda weights: torch.optim.AdamW(weights, **ADAM)),
        "stochastic": (torch.bfloat16, lambda weights: RoundingAdamW([{"params": weights}], 0, **ADAM)),
    }
    moved = {}
    for kind, (dtype, create) in kinds.items():
        ones = (torch.ones(2, 100, 10, 10, dtype=dtype).to(memory_format=torch.channels_last) for _ in range(3))
        optimizer = create(weights := [tensor.requires_grad_() for tensor in ones])
        for step in range(50):
            for weight, sign in zip(weights, (1, -1, 1), strict=True):
                weight.grad = torch.full_like(weight, sign * (1 + step % 3))
                weight.grad[1] *= -1
            optimizer.step()
        moved[kind] = [half.float().mean().item() - 1 for weight in weights for half in weight]
    assert moved["nearest"] == [0] * 6
    assert moved["stochastic"] == pytest.approx(moved["fp32"], rel=0.03)


def test_a_run_follows_the_plain_one_in_half_the_memory_and_resumes_exactly(project, passes):
    settings = (*ROUNDING, "checkpoint.every=1", "ema.decay=0.5")
    narrow = project.train(*settings)
    assert {parameter.dtype for parameter in passes[0][0].parameters()} == {torch.bfloat16}
    assert_identical_runs(narrow, project.train(*settings, into=resumed_copy(narrow, 1)), 3)

    plain = (*settings, "train.stochastic_rounding=false", "train.precision=bf16")
    wide = project.train(*plain, into="wide")
    assert [m["loss"] for m in metrics(narrow)] == pytest.approx([m["loss"] for m in metrics(wide)], rel=0.02)
    change = distance(saved(wide, 3), saved(wide, 1))
    assert distance(saved(narrow, 3), saved(wide, 3)) < 0.3 * change
    assert saved(narrow, 3, "optimizer").keys() == saved(wide, 3, "optimizer").keys()

    for start, ending in ((narrow, plain), (wide, settings)):
        crossed = project.train(*ending, into=resumed_copy(start, 2))
        assert distance(saved(crossed, 3), saved(start, 3)) < 0.2 * change


@pytest.mark.exhaustive
def test_two_ranks_round_alike(project):
    """The ranks' weights are compared by the fault, since nothing in DDP would notice if they parted."""
    job = run_ranks(
        project.file, *sets(*ROUNDING), ranks=2, fault="compare_weights_at_step:0:3 compare_weights_at_step:1:3"
    )
    assert "the ranks' weights are equal" in job.log
