"""Reporting from a thread, so that a file or service that fails or blocks costs the run nothing."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from trainer.base import activity
from trainer.base.errors import SteadyTuneError
from trainer.checkpoint.ownership import TakenOver

log = logging.getLogger(__name__)

_MAX_BACKLOG = 10_000

Call = Callable[[], object]


class Outlet:
    """Runs calls in order. A spell of failures gives one warning, and calls are dropped while the backlog is full."""

    def __init__(self, name: str, idle_call: Call | None = None, idle_seconds: float | None = None) -> None:
        """`idle_call` runs whenever no other call has come for `idle_seconds`."""
        self._name, self._idle_call, self._idle_seconds = name, idle_call, idle_seconds
        self._calls: queue.Queue[Call | None] = queue.Queue(_MAX_BACKLOG)
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, call: Call | None) -> None:
        with suppress(queue.Full):
            self._calls.put_nowait(call)

    @staticmethod
    def close_all(outlets: Iterable["Outlet"], seconds: float) -> None:
        """Wait for the calls so far, but only for that long."""
        deadline, outlets = time.monotonic() + seconds, list(outlets)
        for outlet in outlets:
            outlet.submit(None)
        for outlet in outlets:
            outlet._thread.join(max(deadline - time.monotonic(), 0))
            if outlet._thread.is_alive():
                log.warning("Gave up waiting for %s after %g s, so it may be incomplete.", outlet._name, seconds)

    def _serve(self) -> None:
        is_failing = False
        while call := self._next_call():
            try:
                with activity.in_background():
                    call()
                is_failing = False
            except TakenOver:  # the loop reports it
                return
            except Exception as error:
                if not is_failing:
                    reason = error if isinstance(error, SteadyTuneError) else repr(error)
                    log.warning("%s cannot be written, and the run goes on without it. %s", self._name, reason)
                is_failing = True

    def _next_call(self) -> Call | None:
        try:
            return self._calls.get(timeout=self._idle_seconds)
        except queue.Empty:
            return self._idle_call
