"""Testing the weights: at each start, at each checkpoint, and whenever a step's loss or gradient gives cause.

A step's own loss depends more on its timesteps than on the weights, and no step follows the last one. So the test is a
forward pass on the same few samples with the same noise, whose loss changes only when the weights do.
"""

import logging
import math
import re
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.base.errors import RunError
from trainer.cache.reader import VariantDraw
from trainer.checkpoint.folder import Checkpoints
from trainer.checkpoint.format import Provenance
from trainer.checkpoint.progress import Health
from trainer.config import flatten
from trainer.families import Family
from trainer.training.callbacks import EvalContext
from trainer.training.data.batches import Batch, compute_loss
from trainer.training.data.order import BatchOrder, MicroBatch, share_of
from trainer.training.losses import make_loss_fn
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)

_MICRO_BATCHES = 2
_BLOW_UP = 3
"""A loss of this many times the lowest has blown up."""
_RUIN = 1.5
"""While the loss after a blow-up is this many times the first, the weights are far worse than no training."""
_ARITHMETIC = re.compile(r"train\.(precision|quantise|attention|.*_products|stochastic_rounding)|loss\..*")

Losses = Sequence[float | None]
"""Each test sample's loss, or None if it is not finite."""


class WeightTest:
    """The run's first micro-batches, at evenly spaced timesteps and with fixed noise. It is their `Order`, too."""

    def __init__(self, plan: RunPlan, family: Family, order: BatchOrder, context: EvalContext) -> None:
        config = plan.config
        self._family = family
        self._context = context
        self._seed = config.seed
        self._loss_fn = make_loss_fn(config.loss)
        self._loader = context.loader.in_order(self, pad=False)
        self.batch_size = order.batch_size

        batches = [order.micro_batch(number) for number in range(_MICRO_BATCHES)]
        self._share = share_of(batches, 0, self.batch_size, plan.mesh)
        slots = [number * self.batch_size + row for number, batch in enumerate(batches) for row in range(len(batch))]
        self._quantiles = {slot: (place + 0.5) / len(slots) for place, slot in enumerate(slots)}
        settings = config.model_dump(mode="json", include={"seed", "loss", "timesteps"})
        self.digest = digest_values(plan.provenance.dataset, batches, settings)

    def losses(self) -> Losses:
        """Every rank calls this, and gets the same."""
        group = self._context.engine.group
        losses = torch.zeros(_MICRO_BATCHES * self.batch_size, device=group.control.device)
        with activity.phase("testing the weights", len(self._share)) as phase:
            for plan in self._share:
                own = self._context.infer(partial(self._losses_of, self._loader.load(plan)))
                if not plan.is_filler:
                    losses[plan.first_slot : plan.first_slot + len(plan.samples)] = own
                phase.advance()
            by_slot = group.sum_over_samples(losses).tolist()
        return [by_slot[slot] if math.isfinite(by_slot[slot]) else None for slot in self._quantiles]

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        quantile = self._quantiles.get(slot, 0.5)  # a filler's slot is past the end
        return quantile, np.random.Generator(np.random.PCG64([self._seed, slot]))

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]:
        return [VariantDraw(dropout=1)] * len(plan.samples)

    def _losses_of(self, batch: Batch) -> Tensor:
        models = self._context.networks.models
        return compute_loss(self._family, models, self._loader.with_trained_text(batch), self._loss_fn)


class HealthCheck:
    """Judges the tests, and has the checkpoints marked and pruned accordingly. Every rank makes every call."""

    def __init__(self, plan: RunPlan, test: WeightTest, context: EvalContext, checkpoints: Checkpoints) -> None:
        self._plan = plan
        self._test = test
        self._state = context.state
        self._progress = context.state.progress
        self._saver = context.saver
        self._control = context.engine.group.control
        self._checkpoints = checkpoints
        self._samples_at_start = self._progress.tally.samples
        self._highest_alarm = 0.0
        self.tested_step = plan.start
        self.has_diverged = False

    def check_start(self) -> None:
        """Test the weights that the run begins with, before any step. They may never have been tested."""
        start = self._plan.start
        losses = self._test.losses()
        if self._progress.health.test != self._test.digest:
            self._begin_comparing(losses)
        if fault := self._fault_in(start, losses):
            self._refuse_start(fault)
        if start:
            self._control.on_rank0(lambda: self._checkpoints.clear_doubts(start))
        self._record(start, losses)

    def check(self, step: int) -> None:
        """Test the weights after this step, and raise if training cannot go on from them, or end with them."""
        self.tested_step = step
        losses = self._test.losses()
        if fault := self._fault_in(step, losses):
            self._give_up(step, fault)
        self._record(step, losses)

    def confirm(self, applied_step: int) -> None:
        """A step with a finite gradient proves what no forward pass can: that training can go on from the weights."""
        health = self._progress.health
        if health.sound_step < health.passed_step < applied_step:
            self._progress.health = health.model_copy(update={"sound_step": health.passed_step})
            self._saver.settle(self._progress.health)

    def blame_weights(self, step: int, steps_in_a_row: int) -> NoReturn:
        """Stop a run whose last steps have all been faulty, whichever files they held."""
        fault = f"the loss or gradient was not finite in {steps_in_a_row} steps in a row"
        if self._progress.tally.samples == self._samples_at_start:
            self._refuse_start(fault)
        self._give_up(step, fault)

    def is_alarming(self, training_loss: float) -> bool:
        """Whether the loss calls for a test. Each alarm raises the bar, so that a noisy loss costs only a few."""
        if training_loss > max(_BLOW_UP * self._progress.health.lowest_loss, self._highest_alarm):
            self._highest_alarm = training_loss
            return True
        return False

    def _begin_comparing(self, losses: Losses) -> None:
        """Take these losses as the first of a new test, as after a change of the seed, the batch size or the data."""
        earlier = self._progress.health
        health = earlier.model_copy()
        health.test = self._test.digest
        health.first_losses = list(losses)
        health.lowest_loss = loss = _mean(losses, health)
        if not earlier.has_recovered:
            # Weights that have blown up must not become the standard. They stay as far above it as they were.
            to_first = _mean(earlier.first_losses, earlier) / earlier.latest_loss
            health.first_losses = [None if own is None else own * to_first for own in losses]
            health.lowest_loss = loss * earlier.lowest_loss / earlier.latest_loss
        self._progress.health = health

    def _fault_in(self, step: int, losses: Losses) -> str | None:
        """A loss that has blown up but is finite may recover, so it is a fault only after the last step."""
        is_last = step == self._plan.steps
        fault = self._describe_fault("the weights", losses, is_last=is_last)
        if is_last and not fault and self._state.has_average:
            self._saver.finish()  # after which a rescue has no need of the live weights
            with self._state.replacing_by_average():
                fault = self._describe_fault("the averaged weights", self._test.losses(), is_last=True)
        return fault

    def _describe_fault(self, weights: str, losses: Losses, *, is_last: bool) -> str | None:
        health = self._progress.health
        loss = _mean(losses, health)
        if math.isnan(loss):
            return f"{weights} give a loss that is not finite"
        if is_last and _is_ruined(loss, health):
            return f"{weights} give a loss of {loss:.3g}, where it began at {_mean(health.first_losses, health):.3g}"
        return None

    def _record(self, step: int, losses: Losses) -> None:
        health = self._progress.health.model_copy()
        health.latest_loss = loss = _mean(losses, health)
        if loss < health.lowest_loss:
            health.lowest_loss = loss
            health.has_recovered = True
        elif _has_blown_up(loss, health) and health.has_recovered:
            health.has_recovered = False
            health.before_blow_up = health.sound_step
            self._tell_blow_up(step, loss, health)

        has_checkpoint = self._saver.latest == step > 0
        is_ruined = _is_ruined(loss, health)
        if has_checkpoint and not is_ruined:
            health.passed_step = step
        if step == self._plan.steps:
            health.sound_step = step
        self._progress.health = health
        if has_checkpoint and (is_ruined or step == self._plan.steps):  # for the others, `confirm` does it
            self._saver.settle(health)

    def _tell_blow_up(self, step: int, loss: float, health: Health) -> None:
        if not self._control.is_rank0:
            return
        if kept := health.before_blow_up:
            remedy = (
                f"The checkpoint of step {kept}, from before that, is kept. "
                f"To go back to it, set checkpoint.start_from={kept} and lower optimizer.lr."
            )
        else:
            remedy = "There is no checkpoint from before that. If it does not, start again with a lower optimizer.lr."
        log.warning(
            "By step %d the loss has blown up, from %.3g to %.3g on the same samples. "
            "The run goes on, since it may recover. %s",
            step,
            health.lowest_loss,
            loss,
            remedy,
        )

    def _refuse_start(self, fault: str) -> NoReturn:
        """The checkpoint is to blame only if it was never found sound, and nothing else has changed."""
        self.has_diverged = True
        marker, config = self._plan.resume_from, self._plan.config
        if marker is None:
            remedy = "Check the model's files."
            if config.train.precision == "fp16":
                remedy = "Use bf16 or fp32 for train.precision, or check the model's files."
            raise RunError(f"Training cannot begin: {fault}. {remedy}")

        if changes := changed_arithmetic(marker.provenance, self._plan.provenance):
            remedy = f"Since it was saved, {'; '.join(changes)}. Restore that, and the run goes on."
        elif self._control.on_rank0(lambda: self._checkpoints.is_proven(marker.step), bool):
            remedy = "Its weights have worked before, so check this machine's GPU, driver and libraries."
        else:
            self._give_up(marker.step, fault, since=marker.step)
        folder = self._checkpoints.at(marker.step)
        raise RunError(f"Cannot go on from {folder}, which stays as it is: {fault}. {remedy}")

    def _give_up(self, step: int, fault: str, since: int | None = None) -> NoReturn:
        """Mark the checkpoints from step `since` on. By default, those are the ones after the last sound one."""
        self.has_diverged = True
        if since is None:
            sound_step = self._progress.health.sound_step
            since = sound_step + 1 if sound_step else self._plan.start
        finding = f"After step {step}, {fault}."
        resumes_from = self._saver.mark_diverged(since, finding)
        remedy = "Lower optimizer.lr"
        if self._plan.config.train.precision == "fp16":
            remedy += ", or use bf16 or fp32 for train.precision"
        start = f"resumes from step {resumes_from}" if resumes_from else "starts from the beginning"
        raise RunError(f"Training has diverged, and nothing is exported. {finding} {remedy}. The run then {start}.")


def changed_arithmetic(then: Provenance, now: Provenance) -> list[str]:
    """The changes to the settings that can make the same weights overflow, or stop overflowing."""
    before, after = flatten(then.config), flatten(now.config)
    return [
        f"{key} has changed from {value} to {after[key]}"
        for key, value in before.items()
        if _ARITHMETIC.fullmatch(key) and key in after and after[key] != value
    ]


def _mean(losses: Losses, health: Health) -> float:
    """NaN if half of the losses are not finite. A sample that failed the first test too says nothing of the weights."""
    counted = [loss for loss, first in zip(losses, health.first_losses, strict=True) if first is not None]
    finite = [loss for loss in counted if loss is not None]
    return fmean(finite) if len(finite) > len(counted) / 2 else math.nan


def _has_blown_up(loss: float, health: Health) -> bool:
    return loss > _BLOW_UP * health.lowest_loss > 0


def _is_ruined(loss: float, health: Health) -> bool:
    is_after_blow_up = _has_blown_up(loss, health) or not health.has_recovered
    return is_after_blow_up and loss > _RUIN * _mean(health.first_losses, health)
