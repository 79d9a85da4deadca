"""Keeping status.json up to date, on rank 0 of the job that owns the output."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from trainer.base import activity
from trainer.cluster.health.incident import Verdict
from trainer.report.outlet import Outlet
from trainer.status import STATUS, WAITING_FOR_SPACE, State, Status, read_status, this_machine
from trainer.storage import DiskError, LocalLocation, Location, StorageError

_MAX_INTERVAL_SECONDS = 5
_MIN_LOST_SECONDS = 10
EXIT_SECONDS = 4
"""How long the end of a run that has stopped or failed waits for the report and the logs, and again for its status."""


class StatusWriter:
    """It does nothing until `start`."""

    def __init__(self, root: Location, job: str, heartbeat_timeout: float) -> None:
        self._root, self._lost_after = root, max(heartbeat_timeout, _MIN_LOST_SECONDS)
        self._status = Status(
            state="running", lost_after=self._lost_after, job=job, machine=this_machine(), pid=os.getpid()
        )
        self._earlier: Status | None = None
        self._outlet: Outlet | None = None
        self.training: activity.Phase | None = None
        self.on_end: Callable[[], None] = lambda: None
        """Runs before the final state is written."""

    @property
    def has_replaced_a_run(self) -> bool:
        """Whether the status before this one was that of a run that had trained, and had ended in order."""
        return bool(self._earlier and self._earlier.step and self._earlier.state in ("done", "stopped"))

    def start(self) -> None:
        with suppress(StorageError):
            self._earlier = read_status(self._root)
        self._outlet = Outlet(STATUS, self._write, min(self._lost_after / 5, _MAX_INTERVAL_SECONDS))
        self.update(**self._earlier.model_dump(include={"step", "steps", "skipped_steps"}) if self._earlier else {})

    def follow_training(self, phase: activity.Phase) -> None:
        """From now on, take the step and the time left from this phase."""
        self.training = phase

    def update(self, **values: object) -> None:
        self._status = self._status.model_copy(update=values)
        if outlet := self._outlet:
            outlet.submit(self._write)

    def current(self) -> Status:
        status, training = self._status, self.training
        now: dict[str, object] = {"updated": round(time.time(), 3)} | ({"step": training.done} if training else {})
        if status.state == "running":
            phase = activity.current()
            now |= {"phase": phase.name, "seconds_left": training and training.seconds_left()}
            if phase.name == WAITING_FOR_SPACE:
                now |= {"message": phase.note, "seconds_left": None}
        return status.model_copy(update=now)

    def end(self, state: State, message: str = "") -> None:
        self._status = self._status.model_copy(update={"state": state, "message": message})
        self.on_end()
        self._close(self.current())

    def fail(self, verdict: Verdict) -> None:
        if verdict.exit_status == 2 and self._earlier and not self.training:  # a refused start changes nothing
            self._close(self._earlier)
        else:
            self.end("stopped" if verdict.exit_status > 128 else "failed", verdict.message)

    def _write(self, status: Status | None = None) -> None:
        file = self._root / STATUS
        data = (status or self.current()).encode()
        try:
            file.write(data)
        except DiskError as error:
            if not (error.is_full and isinstance(file, LocalLocation) and file.info()):
                raise
            # A full disk has no room for a new file, but this one fits into the block that it has. JSON allows the
            # padding, and the checksum shows a reader that has come in the middle of the write.
            with file.path.open("r+b") as existing:
                existing.write(data.ljust(file.path.stat().st_size))

    def _close(self, last: Status) -> None:
        outlet, self._outlet = self._outlet, None
        if outlet:
            outlet.submit(lambda: self._write(last))
            Outlet.close_all([outlet], EXIT_SECONDS)
