"""Each step's loss and gradient norm, left on the device until a log step asks for them."""

import logging
import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.cluster.engines.group import Group
from trainer.errors import RunError
from trainer.report.metrics import MetricsLog, StepMetrics
from trainer.training.pace import Pace

log = logging.getLogger(__name__)

_MAX_BAD_STEPS = 3
_MAX_OVERFLOWS = 30  # fp16's loss scale halves with each, and finds its level in far fewer


class _Step(NamedTuple):
    number: int
    loss: Tensor
    grad_norm: Tensor
    lr: float


class Journal:
    def __init__(self, group: Group, pace: Pace, metrics: MetricsLog | None, *, steps: int, scales_loss: bool) -> None:
        """Only the leader has `metrics`."""
        self._group, self._metrics, self._scales_loss = group, metrics, scales_loss
        self._pace = pace
        self._max_bad_steps = min(_MAX_BAD_STEPS, steps)
        self._unread: list[_Step] = []
        self._bad_steps = self._overflows = 0
        self._images, self._since = 0, time.perf_counter()

    def add(self, step: int, loss: Tensor, grad_norm: Tensor, lr: float, images: int) -> None:
        self._unread.append(_Step(step, loss, grad_norm, lr))
        self._images += images

    def review(self, *, log_it: bool) -> None:
        """Wait for the device, stop a run that has diverged, and perhaps log the latest step. All ranks call this."""
        steps, self._unread = self._unread, []
        losses = self._group.sum(torch.stack([step.loss for step in steps])).tolist()
        norms = torch.stack([step.grad_norm for step in steps]).tolist()
        if self._group.team.size > 1:
            paces = self._group.sum(self._pace.take().to(self._group.team.device)).cpu()
            if self._metrics:
                self._pace.compare(paces, len(steps))
        for step, loss, norm in zip(steps, losses, norms, strict=True):
            self._check(step.number, loss, norm)
        if log_it and self._metrics:
            now = time.perf_counter()
            rate = self._images / (now - self._since)
            self._metrics.write(StepMetrics(steps[-1].number, losses[-1], steps[-1].lr, norms[-1], rate))
            self._images, self._since = 0, now

    def _check(self, step: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self._bad_steps = self._overflows = 0
            return
        if self._scales_loss and math.isfinite(loss):
            self._overflows += 1
            what = "its gradient overflowed fp16, and the loss scale is lowered"
        else:
            self._bad_steps += 1
            what = f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if self._metrics:
            log.warning("Step %d changed nothing: %s.", step, what)
        if self._bad_steps >= self._max_bad_steps or self._overflows >= _MAX_OVERFLOWS:
            raise RunError(
                f"Training stopped at step {step}: the loss or gradient was not finite in "
                f"{self._bad_steps + self._overflows} steps in a row. None of them was applied. "
                "Lower optimizer.lr, use bf16 or fp32 for train.precision, or check the model's weights."
            )
