"""Writing reports in the background, so that a file or a service that fails or blocks costs the run nothing."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import wait

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.errors import SteadyTuneError
from trainer.checkpoint.ownership import TakenOver

log = logging.getLogger(__name__)

_MAX_BACKLOG = 10_000

Write = Callable[[], object]


class BestEffortWriter:
    """Runs the writes to one file or service in order, in the background. None of them raises to the caller.

    A spell of failures gives one warning with the `name`. Writes are dropped while too many are waiting.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._background = Background()
        self._closed = threading.Event()
        self._is_failing = False
        self._is_taken_over = False

    def submit(self, write: Write) -> None:
        if not self._closed.is_set() and self._background.backlog < _MAX_BACKLOG:
            self._background.submit(self._try, write)

    def repeat(self, write: Write, seconds: float) -> None:
        """Run the write again and again, with this pause in between, until the writer is closed."""

        def write_unless_closed() -> None:
            if not self._closed.is_set():
                self._try(write)

        def keep_submitting() -> None:
            while not self._closed.wait(seconds):
                self._background.submit(write_unless_closed).result()

        threading.Thread(target=keep_submitting, daemon=True).start()

    @staticmethod
    def close_all(writers: Iterable["BestEffortWriter"], seconds: float) -> None:
        """Take no more writes, and wait for those submitted so far, but for at most `seconds` in all."""
        names = {}
        for writer in writers:
            writer._closed.set()
            drained = writer._background.submit(lambda: None)
            names[drained] = writer._name
        wait(names, seconds)
        for drained, name in names.items():
            if not drained.done():
                log.warning("Gave up waiting for %s after %g s, so it may be incomplete.", name, seconds)

    def _try(self, write: Write) -> None:
        if self._is_taken_over:
            return
        try:
            with activity.in_background():
                write()
            self._is_failing = False
        except TakenOver:  # another job owns the output now, which the training loop reports
            self._is_taken_over = True
        except Exception as error:
            if not self._is_failing:
                reason = error if isinstance(error, SteadyTuneError) else repr(error)
                log.warning("%s cannot be written, and the run goes on without it. %s", self._name, reason)
            self._is_failing = True
