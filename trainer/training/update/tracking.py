"""Knowing from another thread which step the weights hold, on a device that may run behind the host.

An event before each update and one after it work as a sequence lock: a copy of the weights is whole if the same update
was the last to have ended before the copy, and the last to have begun after it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch

from trainer.base.devices import is_accelerator, record_event, side_stream
from trainer.training.update.optimizer import running_values


@dataclass(eq=False)
class Update:
    step: int
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool] = bool
    has_failed: bool = False
    optimizer_groups: list[dict[str, int | float]] = field(default_factory=list)
    """The optimizer's values on the host as this update left them. The host may be ahead by now."""


class UpdateTracker:
    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._updates: deque[Update] = deque()

    @contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Wraps all that changes the weights or the optimizer's state."""
        while len(self._updates) > 1 and self._updates[1].has_begun():
            self._updates.popleft()
        self._updates.append(update := Update(step, self._record_event()))
        try:
            yield
        except BaseException:
            update.has_failed = True
            raise
        update.optimizer_groups = running_values(self._optimizer)
        update.has_ended = self._record_event()

    def latest(self) -> Update | None:
        """The last update that the device has begun."""
        return next((update for update in reversed(self._updates.copy()) if update.has_begun()), None)

    def reading(self) -> AbstractContextManager[object]:
        """A stream for copies, since the main one may be stuck behind a collective."""
        return side_stream(self._device)

    def _record_event(self) -> Callable[[], bool]:
        """A function that tells, without waiting, whether the device has done all that is queued now."""
        return record_event(self._device).query if is_accelerator(self._device) else lambda: True
