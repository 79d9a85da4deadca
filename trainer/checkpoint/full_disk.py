"""Waiting for space when a save finds the disk full. Ending the run would lose every step since its last checkpoint."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from trainer.base import activity
from trainer.base.errors import Interrupted
from trainer.base.text import size
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.signals import StopRequest
from trainer.status import WAITING_FOR_SPACE
from trainer.storage import DiskError, LocalLocation, Location

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
# A quota does not show in a disk's free space, so only another try can tell. The pause is this many times its length.
_PAUSE_PER_TRY = 3


@dataclass(frozen=True)
class SpaceWait:
    """All ranks wait together, outside any collective, so that no rank seems stuck and no backend times out."""

    control: ControlPlane
    signals: StopRequest
    disk: Location
    """The folder that this rank writes to."""
    bytes_needed: int
    step: int
    saved_step: int

    def until_written(self, write: Callable[[], None], undo: Callable[[], None]) -> None:
        """Call `write` until no rank finds its disk full, and `undo` after each failure. Every rank calls this."""
        is_told = False
        while True:
            began = time.monotonic()
            own_failure = self._try(write)
            failures = list(filter(None, self.control.all_gather(own_failure, str)))
            if not failures:
                return
            undo()
            if self.control.is_rank0 and not is_told:
                log.warning("%s", failures[0])
                is_told = True
            pause = _PAUSE_PER_TRY * (time.monotonic() - began)
            self._wait(failures[0], pause, is_own_disk=bool(own_failure))

    def _try(self, write: Callable[[], None]) -> str:
        """What to tell the user if the disk is full, and otherwise nothing."""
        try:
            write()
        except DiskError as error:
            if not error.is_full:
                raise
            needed = size(self.bytes_needed) if self.bytes_needed else "some space"
            return (
                f"The disk of {self.disk} on {self.control.me.host} is full. "
                f"Free {needed} there, and the run saves step {self.step} and goes on by itself."
            )
        return ""

    def _wait(self, message: str, pause: float, *, is_own_disk: bool) -> None:
        earliest = time.monotonic() + pause
        with activity.phase(WAITING_FOR_SPACE) as phase:
            phase.note = message
            while True:
                time.sleep(_POLL_SECONDS)
                phase.advance(0)
                is_ready = time.monotonic() > earliest and (not is_own_disk or self._has_room())
                answers = self.control.all_gather((is_ready, self.signals.signal_number), tuple[bool, int])
                if signal_number := max(number for _, number in answers):
                    raise Interrupted(signal_number, self._what_is_lost())
                if all(ready for ready, _ in answers):
                    return

    def _has_room(self) -> bool:
        return not isinstance(self.disk, LocalLocation) or self.disk.free_bytes() > self.bytes_needed

    def _what_is_lost(self) -> str:
        if self.step == self.saved_step:
            return f"The disk is full. Step {self.step} is saved, and the same command resumes from it."
        start = f"resumes from step {self.saved_step}" if self.saved_step else "starts from the beginning"
        return f"Step {self.step} is not saved, since the disk is full. The same command {start}."
