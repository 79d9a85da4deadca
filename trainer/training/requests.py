"""What signals and clocks ask of the loop. They differ between ranks, so all ranks act on the most urgent request."""

import math
import time
from dataclasses import dataclass

from trainer.checkpoint.ownership import Ownership
from trainer.checkpoint.saving import Saver
from trainer.cluster.signals import StopRequest
from trainer.parallel.group import Group
from trainer.training.plan import RunPlan

_NOTHING, _SAVE, _OUT_OF_TIME, _SIGNAL = range(4)


class Request(int):
    """A code that is larger the more urgent it is."""

    @property
    def saves(self) -> bool:
        return self >= _SAVE

    @property
    def stops(self) -> bool:
        return self >= _OUT_OF_TIME

    @property
    def signal_number(self) -> int:
        """0 if no signal has come."""
        return max(self - _SIGNAL, 0)


@dataclass(frozen=True)
class Requests:
    plan: RunPlan
    group: Group
    saver: Saver
    ownership: Ownership
    signals: StopRequest
    began: float
    """When the run began, by `time.monotonic`."""

    def agree(self, step: int) -> Request:
        """The request after this step. Every rank calls this."""
        self.ownership.raise_if_lost()
        return Request(self.group.largest(self._own(step)))

    def _own(self, step: int) -> int:
        config, now = self.plan.config, time.monotonic()
        if self.signals.signal_number:
            return _SIGNAL + self.signals.signal_number
        if step < self.plan.steps and now > self.began + 60 * (config.train.max_minutes or math.inf):
            return _OUT_OF_TIME
        return _SAVE if now > self.saver.last_saved + 60 * (config.checkpoint.every_minutes or math.inf) else _NOTHING
