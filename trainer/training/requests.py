"""Signals and clocks that ask the trainer to save or stop. Each rank has its own, so all act on the most urgent."""

import time
from dataclasses import dataclass

from trainer.checkpoint.ownership import Ownership
from trainer.checkpoint.saving import Saver
from trainer.cluster.signals import StopRequest
from trainer.parallel.group import Group
from trainer.training.plan import RunPlan

# Urgencies, as integers so that one all-reduce finds the highest. A signal's number is added to `_SIGNAL`.
_NOTHING = 0
_SAVE = 1
_OUT_OF_TIME = 2
_SIGNAL = 3


@dataclass(frozen=True)
class Decision:
    """What all ranks do after a step."""

    saves: bool
    stops: bool
    signal_number: int
    """The signal that stops the run, or 0 if none has come."""


@dataclass(frozen=True)
class Requests:
    plan: RunPlan
    group: Group
    saver: Saver
    ownership: Ownership
    signals: StopRequest
    began: float
    """When the run began, by `time.monotonic`."""

    def agree(self, step: int) -> Decision:
        """Decide whether to save or stop after this step. Every rank calls this, and gets the same answer."""
        self.ownership.raise_if_lost()
        urgency = self.group.largest(self._urgency_on_this_rank(step))
        return Decision(saves=urgency >= _SAVE, stops=urgency >= _OUT_OF_TIME, signal_number=max(urgency - _SIGNAL, 0))

    def _urgency_on_this_rank(self, step: int) -> int:
        if self.signals.signal_number:
            return _SIGNAL + self.signals.signal_number
        config = self.plan.config
        if step < self.plan.steps and _have_passed(config.train.max_minutes, since=self.began):
            return _OUT_OF_TIME
        if _have_passed(config.checkpoint.every_minutes, since=self.saver.last_saved):
            return _SAVE
        return _NOTHING


def _have_passed(minutes: float | None, since: float) -> bool:
    if not minutes:
        return False
    return time.monotonic() > since + 60 * minutes
