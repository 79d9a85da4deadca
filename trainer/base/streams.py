"""Standard output and error that cost a run nothing when their reader stalls or goes away."""

import io
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

_MAX_PENDING_BYTES = 16 << 20
_STALL_SECONDS = 1
_WRITE_SECONDS = 0.1
_EXIT_SECONDS = 2


@contextmanager
def never_blocking(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Replace that stream of `sys` for the length of the block."""
    original = getattr(sys, name)
    if original is None:  # the descriptor is closed
        yield
        return
    original.flush()
    writer = _Writer(original.fileno())
    setattr(sys, name, io.TextIOWrapper(writer, original.encoding, "backslashreplace", write_through=True))
    try:
        yield
    finally:
        writer.finish()
        setattr(sys, name, original)


def finish_streams() -> None:
    """Deliver what is pending, as far as the readers take it. For an exit that unwinds nothing."""
    for writer in list(_Writer.active):
        writer.finish()


class _Writer(io.RawIOBase):
    """Hands its bytes to a thread, which keeps them through a stall and drops them on an error.

    Native code writes to the descriptor itself, so that points at the null device for as long as the trouble lasts.
    """

    active: set["_Writer"] = set()  # noqa: RUF012

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._target, self._null = descriptor, os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
        self._pending, self._changed = bytearray(), threading.Condition()
        self._is_muted = self._has_failed = False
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
        """Wait for as long as the reader keeps taking bytes."""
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
            sent, self._has_failed = os.write(self._target, chunk), False
        except OSError:  # a closed pipe or terminal, or a full disk
            sent, self._has_failed = len(chunk), True
        with self._changed:
            del self._pending[:sent]
            self._changed.notify_all()

    def _has_room(self, seconds: float) -> bool:
        return bool(select.select([], [self._target], [], seconds)[1])

    def _mute(self, muted: bool) -> None:
        if muted != self._is_muted:
            os.dup2(self._null if muted else self._target, self._descriptor)
            self._is_muted = muted
