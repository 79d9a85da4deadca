"""Each step's loss and gradient norm, left on the device until a log step asks for them."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.devices import peak_bytes
from trainer.errors import RunError
from trainer.parallel.group import Group
from trainer.report.recorder import Recorder, StepMetrics
from trainer.training.data.order import BatchOrder, MicroBatch
from trainer.training.losses import noise_levels
from trainer.training.stragglers import StragglerDetector
from trainer.training.throughput import Workload

log = logging.getLogger(__name__)

_MAX_BAD_STEPS = 3
_MAX_OVERFLOWS = 30  # fp16's loss scale halves with each, and settles in far fewer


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


class _Step(NamedTuple):
    number: int
    results: list[MicroBatchResult]
    grad_norm: Tensor
    lr: float


class MetricsBuffer:
    def __init__(
        self,
        group: Group,
        stragglers: StragglerDetector,
        order: BatchOrder,
        workload: Workload,
        recorder: Recorder | None,
        *,
        steps: int,
        by_sample: bool,
        scales_loss: bool,
    ) -> None:
        """Only rank 0 has a `recorder`. With `by_sample`, it gets each sample's loss."""
        self._group, self._recorder, self._scales_loss = group, recorder, scales_loss
        self._stragglers, self._order, self._workload, self._by_sample = stragglers, order, workload, by_sample
        self._max_bad_steps = min(_MAX_BAD_STEPS, steps)
        self._unread: list[_Step] = []
        self._bad_steps = self._overflows = 0
        self.last_finite_step, self.has_diverged = 0, False
        self._images, self._flops, self._since = 0, 0.0, time.perf_counter()

    def add(self, step: int, results: list[MicroBatchResult], grad_norm: Tensor, lr: float) -> None:
        self._unread.append(_Step(step, results, grad_norm, lr))
        self._images += results[0].plan.step_samples
        if self._recorder:
            self._flops += self._workload.flops_of(self._order.global_batch(step))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out of the measured training speed."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def flush(self, *, log_it: bool) -> None:
        """Wait for the device, stop a run that has diverged, and perhaps log the latest step. All ranks call this."""
        steps, self._unread = self._unread, []
        own = [torch.stack([each.loss for each in step.results]).sum() for step in steps]
        losses = self._group.sum_over_samples(torch.stack(own)).tolist()
        if self._by_sample:
            self._record_samples(steps)
        norms = torch.stack([step.grad_norm for step in steps]).tolist()
        if self._group.control.size > 1:
            timings = self._group.sum(self._stragglers.take().to(self._group.control.device)).cpu()
            if self._recorder:
                self._stragglers.compare(timings, len(steps))
        for step, loss, norm in zip(steps, losses, norms, strict=True):
            self._check(step.number, loss, norm)
        if log_it:
            self._log(steps[-1], losses[-1], norms[-1])

    def _log(self, step: _Step, loss: float, grad_norm: float) -> None:
        control = self._group.control
        peak = self._group.largest(peak_bytes(control.device))
        if self._recorder:
            now = time.perf_counter()
            seconds, epoch = now - self._since, self._order.epochs_in(step.number)
            speeds = self._images / seconds, self._flops / seconds / control.size / 1e12
            self._recorder.step(StepMetrics(step.number, loss, step.lr, grad_norm, *speeds, epoch, peak / 1e9))
            self._images, self._flops, self._since = 0, 0.0, now

    def _record_samples(self, steps: list[_Step]) -> None:
        order = self._order
        global_batch_size = order.micro_batches_per_step * order.batch_size
        slots = torch.zeros(len(steps), 2, global_batch_size, device=self._group.control.device)
        for row, step in zip(slots, steps, strict=True):
            for plan, _, losses, timesteps in (each for each in step.results if not each.plan.is_filler):
                times = noise_levels(timesteps)
                real = len(plan.samples)
                row[:, plan.first_slot : plan.first_slot + real] = torch.stack([losses, times])[:, :real]
        slots = self._group.sum_over_samples(slots)
        if self._recorder:
            for (losses, times), step in zip(slots.cpu().numpy(), steps, strict=True):
                # An empty slot has no loss, and so does not count.
                samples = [batch + [0] * (order.batch_size - len(batch)) for batch in order.global_batch(step.number)]
                self._recorder.sample_losses(np.ravel(samples), losses, times)

    def _check(self, step: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self._bad_steps, self._overflows, self.last_finite_step = 0, 0, step
            return
        if self._scales_loss and math.isfinite(loss):
            self._overflows += 1
            what = "its gradient overflowed fp16, and the loss scale is lowered"
        else:
            self._bad_steps += 1
            what = f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if self._recorder:
            log.warning("Step %d changed nothing: %s.", step, what)
        if self._bad_steps >= self._max_bad_steps or self._overflows >= _MAX_OVERFLOWS:
            self.has_diverged = True
            raise Diverged(step, self._bad_steps + self._overflows)
