"""Noticing a rank that keeps the others waiting.

A step takes all ranks equally long, so what is compared is the part that each does alone: waiting for its data, and the
forward pass unless that gathers sharded weights.
"""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer.base.devices import is_accelerator, record_event
from trainer.cluster.control_plane import ControlPlane

log = logging.getLogger(__name__)

_WINDOW_STEPS, _WINDOWS = 10, 3
_SLOWER, _SHARE_OF_TIME = 1.5, 0.1


class StragglerDetector:
    def __init__(self, control: ControlPlane, *, times_forward: bool) -> None:
        self._control, self._times_forward = control, times_forward and control.size > 1
        self._seconds, self._images = 0.0, 0
        self._events: list[tuple[torch.Event, torch.Event]] = []
        self._window = torch.zeros(2, control.size)
        self._window_steps, self._window_began = 0, time.perf_counter()
        self._streaks = [0] * control.size

    @contextmanager
    def on_host(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    @contextmanager
    def forward(self, images: int) -> Iterator[None]:
        self._images += images
        if not (self._times_forward and images):
            yield
        elif is_accelerator(device := self._control.device):
            began = record_event(device, timed=True)
            yield
            self._events.append((began, record_event(device, timed=True)))
        else:
            with self.on_host():
                yield

    def take(self) -> torch.Tensor:
        """This rank's seconds and images since the last call, in its own column. The device must have caught up."""
        own = torch.zeros(2, self._control.size)
        gpu_seconds = sum(began.elapsed_time(ended) for began, ended in self._events) / 1000
        own[0, self._control.rank] = self._seconds + gpu_seconds
        own[1, self._control.rank] = self._images
        self._seconds, self._images, self._events = 0.0, 0, []
        return own

    def compare(self, timings: torch.Tensor, steps: int) -> None:
        """Warn once of a rank that stays slow. `timings` is (2, ranks): the sum of all ranks' `take`."""
        self._window += timings
        self._window_steps += steps
        if self._window_steps < _WINDOW_STEPS:
            return
        (seconds, images), now = self._window.tolist(), time.perf_counter()
        per_image = {rank: seconds[rank] / images[rank] for rank in range(self._control.size) if images[rank]}
        usual = statistics.median_low(per_image.values())
        for rank, own in per_image.items():
            lost_seconds = (own - usual) * images[rank]
            is_slow = own > _SLOWER * usual and lost_seconds > _SHARE_OF_TIME * (now - self._window_began)
            has_been_named = self._streaks[rank] >= _WINDOWS
            self._streaks[rank] = self._streaks[rank] + 1 if is_slow or has_been_named else 0
            if self._streaks[rank] == _WINDOWS:
                log.warning(
                    "Rank %s keeps the others waiting: %.3g s an image, against the usual %.3g s. Check its GPU's "
                    "clock and temperature, other jobs on its host, and its access to the cache.",
                    *(self._control.members[rank], own, usual),
                )
        self._window, self._window_steps, self._window_began = torch.zeros_like(self._window), 0, now
