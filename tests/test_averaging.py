"""Validation and samples with the averaged weights."""

import pytest
import torch

import trainer
from tests.processes import run_ranks, train_in_turn
from tests.projects import (
    assert_identical_runs,
    assert_same_sample,
    assert_same_training,
    metrics,
    pixels,
    rarely,
    saved,
    sets,
)

EVALUATED = (
    "train.steps=4",
    "train.global_batch_size=4",
    "optimizer={lr: 0.02, eps: 1e-4}",
    "lora.alpha=64",
    "ema.decay=0.9",
    "validation={split: 0.1, levels: 1}",
    "sample={every: 2, steps: 2, prompts: [a dog]}",
)
AVERAGED = (*EVALUATED, "validation.averaged=true", "sample.averaged=true")


def last_sample(output):
    return next(output.glob("samples/step-4/*"))


def last_loss(output):
    return metrics(output, "validation.jsonl")[-1]["loss"]


@pytest.mark.parametrize("average", [(), rarely(("ema.decay=", "optimizer.name=schedulefree"))])
def test_the_average_is_evaluated_and_training_does_not_notice(project, average):
    live, averaged = project.train(*EVALUATED, *average, into="live"), project.train(*AVERAGED, *average)
    assert_identical_runs(averaged, live, 4)
    (exported,) = trainer.sample(project.config(*AVERAGED, *average), out=project.folder / "after").images
    assert_same_sample(last_sample(averaged), exported.file)
    assert (pixels(last_sample(live)) - pixels(exported.file)).abs().max() > 2 / 255
    start = (f"lora.init_from={averaged}/export", "train.steps=1")
    first = metrics(project.train(*EVALUATED, *start, into="again"), "validation.jsonl")[0]
    assert last_loss(averaged) == pytest.approx(first["loss"], rel=1e-5) != last_loss(live)


@pytest.mark.parametrize(
    "runs", [["fsdp2 full"], rarely(["zero3 full"]), rarely(["ddp full", "zero2 lora", "zero3 lora", "fsdp2 lora"])]
)
def test_every_strategy_evaluates_the_same_average(project, runs):
    methods = dict(run.split() for run in runs)
    jobs = []
    for strategy, method in methods.items():
        sharding = (f"distributed.strategy={strategy}", f"output_dir={project.folder / strategy}")
        jobs.append((project.file, (*AVERAGED, f"method={method}", *sharding)))
    train_in_turn(jobs)

    by_method = {method: project.train(*AVERAGED, f"method={method}", into=method) for method in set(methods.values())}
    for strategy, method in methods.items():
        alone = by_method[method]
        shared = project.folder / strategy
        assert_same_training(shared, alone, 4)
        assert_same_sample(last_sample(shared), last_sample(alone))
        assert last_loss(shared) == pytest.approx(last_loss(alone), rel=1e-4)


def test_a_failure_while_the_average_is_in_use_saves_the_live_weights(project):
    settings = (*AVERAGED, "validation.split=0", "sample.every=3")
    whole = project.train(*settings, "checkpoint.every=3", into="whole")
    limits = ("checkpoint.every=100", "distributed.stall_timeout=3")
    run_ranks(project.file, *sets(*settings, *limits), fault="sleep_in_later_samples:0:0", status=1)
    torch.testing.assert_close(saved(project.output, 3), saved(whole, 3), rtol=0, atol=0)
