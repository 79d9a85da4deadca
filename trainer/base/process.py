"""Keeping a process from hanging on its console, or on its way out.

A write to standard output blocks when its reader stalls, and an exit handler may wait for a rank or a server that is
gone. Here neither can hold up a run. Only the command line uses this: the Python API leaves its caller's streams alone.
"""

import atexit
import io
import json
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn

from trainer.base.concurrency import Background
from trainer.base.redaction import printable

log = logging.getLogger(__name__)

_MAX_PENDING_BYTES = 16 << 20
_STALL_SECONDS = 1
_WRITE_SECONDS = 0.1
_EXIT_SECONDS = 2
_LAST_WORDS_SECONDS = 3
_CLEAN_UP_SECONDS = 10


@contextmanager
def never_blocking(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Inside the block, a write to `sys.stdout` or `sys.stderr` neither blocks nor fails, whatever its reader does."""
    original = getattr(sys, name)
    if original is None:  # the descriptor is closed
        yield
        return
    original.flush()
    writer = _NonBlockingWriter(original.fileno())
    setattr(sys, name, io.TextIOWrapper(writer, original.encoding, "backslashreplace", write_through=True))
    try:
        yield
    finally:
        writer.finish()
        setattr(sys, name, original)


def exit_at_once(status: int, message: str, *, log_it: bool = False) -> NoReturn:
    """Exit without Python's clean-up, which would wait for the process group and so for ranks that are gone."""
    try:
        Background().submit(_say_last_words, message, log_it).result(_LAST_WORDS_SECONDS)
    finally:
        os._exit(status)


def limit_clean_up(status: int) -> None:
    """Exit with `status` if the exit handlers registered so far take over 10 seconds.

    An experiment tracker's handler may wait for its server without end.
    """
    is_exiting = threading.Event()

    def enforce() -> None:
        is_exiting.wait()
        time.sleep(_CLEAN_UP_SECONDS)
        os._exit(status)

    threading.Thread(target=enforce, daemon=True).start()  # now, since Python starts no thread once it is exiting
    atexit.register(is_exiting.set)


def _say_last_words(message: str, should_log: bool) -> None:
    # torchrun ends with a summary of its own, which blames whoever exited first. It quotes this file.
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        quoted = printable(message)
        details = {"py_callstack": quoted, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(file).write_text(json.dumps({"message": {"message": quoted, "extraInfo": details}}))
    if should_log:
        log.error("%s", message)
    if sys.stderr.isatty():
        sys.stderr.write("\x1b[?25h")  # the progress bar has hidden the cursor
    for stream in (sys.stderr, sys.stdout):
        stream.flush()
    for writer in list(_NonBlockingWriter.active):
        writer.finish()


class _NonBlockingWriter(io.RawIOBase):
    """Writes to a file descriptor from a thread. Up to 16 MiB are kept while the reader stalls, none on an error.

    Native code writes to the descriptor directly and would block too. So for as long as the reader stalls or fails,
    the descriptor is muted: it points at the null device.
    """

    active: ClassVar[set["_NonBlockingWriter"]] = set()

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._target = os.dup(descriptor)
        self._null = os.open(os.devnull, os.O_WRONLY)
        self._pending = bytearray()
        self._changed = threading.Condition()
        self._is_muted = False
        self._has_failed = False
        self._mute(not self._has_room(0))
        self.active.add(self)
        threading.Thread(target=self._deliver, daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._target)

    def write(self, data: Any) -> int:
        with self._changed:
            was_idle = not self._pending
            if len(self._pending) < _MAX_PENDING_BYTES:
                self._pending += data
            self._changed.notify_all()
            if was_idle:  # so that a healthy reader has every line, in order, even if the process is then killed
                self._changed.wait_for(lambda: not self._pending, _WRITE_SECONDS)
        return len(data)

    def finish(self) -> None:
        """Deliver the pending bytes, waiting for as long as the reader keeps taking some."""
        with self._changed:
            while self._pending and self._changed.wait(_EXIT_SECONDS):
                pass
            self.active.discard(self)

    def _deliver(self) -> None:
        while self in self.active or self._pending:
            with self._changed:
                self._changed.wait_for(lambda: self._pending, _STALL_SECONDS)
                chunk = self._pending[: select.PIPE_BUF]
            has_room = self._has_room(_STALL_SECONDS)
            if has_room and chunk:
                self._send(chunk)
            self._mute(self._has_failed or not has_room)

    def _send(self, chunk: bytearray) -> None:
        try:
            sent = os.write(self._target, chunk)
            self._has_failed = False
        except OSError:  # a closed pipe or terminal, or a full disk
            sent = len(chunk)
            self._has_failed = True
        with self._changed:
            del self._pending[:sent]
            self._changed.notify_all()

    def _has_room(self, seconds: float) -> bool:
        _, writable, _ = select.select([], [self._target], [], seconds)
        return bool(writable)

    def _mute(self, muted: bool) -> None:
        if muted != self._is_muted:
            os.dup2(self._null if muted else self._target, self._descriptor)
            self._is_muted = muted
