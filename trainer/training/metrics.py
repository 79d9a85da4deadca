"""Each step's loss and gradient norm, left on the device until a log step or a save asks for them."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.cache.reader import CacheReader
from trainer.checkpoint.progress import Progress, Tally
from trainer.devices import peak_bytes
from trainer.errors import RunError
from trainer.parallel.group import Group
from trainer.report.recorder import Recorder, StepMetrics
from trainer.text import name_some
from trainer.training.data.order import MicroBatch
from trainer.training.losses import noise_levels
from trainer.training.plan import RunPlan
from trainer.training.stragglers import StragglerDetector
from trainer.training.tally import StepCounter, after_line, is_stuck, mean_loss
from trainer.training.throughput import Workload

log = logging.getLogger(__name__)


class Diverged(RunError):
    def __init__(self, step: int, bad_steps: int) -> None:
        super().__init__(
            f"Training stopped at step {step}: the loss or gradient was not finite in {bad_steps} steps in a row. "
            "None of them was applied. Lower optimizer.lr, use bf16 or fp32 for train.precision, or check the model's "
            "weights. The run then resumes from before these weights."
        )
        self.since = step - bad_steps
        """The step that left the weights as they are."""


class MicroBatchResult(NamedTuple):
    plan: MicroBatch
    loss: Tensor
    """The micro-batch's share of the step's loss, a scalar."""
    sample_losses: Tensor
    timesteps: Tensor


class StepResult(NamedTuple):
    number: int
    micro_batches: list[MicroBatchResult]
    """This rank's."""
    loss: Tensor
    """That of all ranks, a scalar."""
    grad_norm: Tensor
    lr: float

    @property
    def samples(self) -> int:
        return self.micro_batches[0].plan.step_samples


class _SampleLosses(NamedTuple):
    """One step's global batch. An empty slot has a loss of zero."""

    samples: NDArray[np.intp]
    losses: NDArray[np.float32]
    noise_levels: NDArray[np.float32]


class MetricsBuffer:
    def __init__(
        self,
        plan: RunPlan,
        group: Group,
        reader: CacheReader,
        counter: StepCounter,
        progress: Progress,
        stragglers: StragglerDetector,
        workload: Workload,
        recorder: Recorder | None,
    ) -> None:
        """Only rank 0 has a `recorder`."""
        self._plan = plan
        self._group = group
        self._reader = reader
        self._counter = counter
        self._order = counter.order
        self._progress = progress
        self._stragglers = stragglers
        self._workload = workload
        self._recorder = recorder
        self._records_samples = plan.config.report.html or reader.source_numbers is not None
        self._unread: list[StepResult] = []
        self.last_finite_step, self.has_diverged = 0, False
        self._restart_speed()

    def sum_loss(self, micro_batches: Sequence[MicroBatchResult]) -> Tensor:
        """The step's loss. Summing it before the update means that a rank which survives the others knows it."""
        return self._group.sum_over_samples(torch.stack([each.loss for each in micro_batches]).sum())

    def add(self, step: StepResult) -> None:
        self._unread.append(step)
        self._images += step.samples
        if self._recorder:
            self._flops += self._workload.flops_of(self._order.global_batch(step.number))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out of the measured training speed."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def flush(self) -> None:
        """Wait for the device, count the steps since the last call, and log a line if one is due. All ranks call it."""
        steps = self._unread
        losses = torch.stack([step.loss for step in steps]).tolist()
        norms = torch.stack([step.grad_norm for step in steps]).tolist()
        by_sample = self._gather_samples(steps) if self._records_samples or not all(map(math.isfinite, losses)) else {}
        if self._group.control.size > 1:
            timings = self._group.sum(self._stragglers.take().to(self._group.control.device)).cpu()
            if self._recorder:
                self._stragglers.compare(timings, len(steps))

        tally = self._progress.tally
        for step, loss, norm in zip(steps, losses, norms, strict=True):
            blamed = []
            if own := by_sample.get(step.number):
                blamed = np.unique(own.samples[~np.isfinite(own.losses)]).tolist()
                if self._recorder:
                    self._recorder.sample_losses(*own)
            before = tally
            tally = self._counter.add(tally, loss, norm, step.samples, blamed)
            if self._recorder and not math.isfinite(norm):
                self._tell_skipped(before, tally, loss, blamed)
            if math.isfinite(norm):
                self.last_finite_step = step.number
            if is_stuck(tally):
                self.has_diverged = True
                raise Diverged(step.number, tally.faulty_in_a_row)

        if self._plan.is_due(tally.step, self._plan.config.train.log_every):
            self._log(tally, steps[-1].lr, norms[-1])
            tally = after_line(tally)
        self._progress.tally = tally
        self._unread = []

    def tally_at(self, number: int) -> Tally:
        """The tally after a step that the device has finished. It uses no collective, and may run on any thread."""
        unread = list(self._unread)  # before the tally, which `flush` replaces before it empties the list
        tally = self._progress.tally
        for step in unread:
            if tally.step < step.number <= number:
                tally = self._counter.add(tally, step.loss.item(), step.grad_norm.item(), step.samples)
        return after_line(tally) if self._plan.is_due(number, self._plan.config.train.log_every) else tally

    def files_of(self, samples: Sequence[int]) -> list[str]:
        return self._sources.take(np.array(samples, int)).to_pylist()

    @cached_property
    def _sources(self) -> Any:
        return self._reader.manifest.table("texts")["source"]

    def _tell_skipped(self, before: Tally, tally: Tally, loss: float, blamed: Sequence[int]) -> None:
        if tally.overflows > before.overflows:
            log.info(
                "Step %d changed nothing: its gradient overflowed fp16, and the loss scale is lowered.", tally.step
            )
            return
        samples = blamed or self._counter.samples_of(tally.step)
        likeliest_first = sorted(samples, key=lambda sample: -tally.suspects.get(sample, 0))
        log.warning(
            "Step %d changed nothing: its %s is not finite %s %s.",
            tally.step,
            "gradient" if math.isfinite(loss) else "loss",
            "for" if blamed else "in a batch of",
            name_some(list(dict.fromkeys(self.files_of(likeliest_first)))),
        )

    def _log(self, tally: Tally, lr: float, grad_norm: float) -> None:
        control = self._group.control
        peak = self._group.largest(peak_bytes(control.device))
        if self._recorder:
            seconds = time.perf_counter() - self._since
            metrics = StepMetrics(
                step=tally.step,
                loss=mean_loss(tally),
                lr=lr,
                grad_norm=grad_norm,
                images_per_second=self._images / seconds,
                tflops=self._flops / seconds / control.size / 1e12,
                epoch=self._order.epochs_in(tally.step),
                samples=tally.samples,
                skipped_steps=tally.skipped_steps,
                peak_memory_gb=peak / 1e9,
            )
            self._recorder.step(metrics)
        self._restart_speed()

    def _restart_speed(self) -> None:
        self._images = 0
        self._flops = 0.0
        self._since = time.perf_counter()

    def _gather_samples(self, steps: Sequence[StepResult]) -> dict[int, _SampleLosses]:
        """Every sample's loss from all ranks, by step."""
        order = self._order
        global_batch_size = order.micro_batches_per_step * order.batch_size
        slots = torch.zeros(len(steps), 2, global_batch_size, device=self._group.control.device)
        for row, step in zip(slots, steps, strict=True):
            for plan, _, losses, timesteps in step.micro_batches:
                if not plan.is_filler:
                    real = len(plan.samples)
                    values = torch.stack([losses, noise_levels(timesteps)])
                    row[:, plan.first_slot : plan.first_slot + real] = values[:, :real]

        gathered = {}
        for (losses, levels), step in zip(self._group.sum_over_samples(slots).cpu().numpy(), steps, strict=True):
            padded = [batch + [0] * (order.batch_size - len(batch)) for batch in order.global_batch(step.number)]
            gathered[step.number] = _SampleLosses(np.ravel(padded), losses, levels)
        return gathered
