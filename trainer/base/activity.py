"""What this process is doing now. Progress displays and the watchdog read it from their own threads."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field

TRAINING = "training"
_POLL_SECONDS = 0.5
_is_in_background = ContextVar("is_in_background", default=False)


@dataclass
class Phase:
    name: str
    total: int | None = None
    done: int = 0
    done_at_start: int = 0
    shared: bool = False
    """Whether other ranks work towards the same total."""
    done_by_peers: int = 0
    uses_step_timeout: bool = False
    """Whether the phase never pauses for long, so that `distributed.timeout` applies instead of `stall_timeout`."""
    note: str = ""
    waiting: bool = False
    """Whether this rank is waiting for another one, which never counts as its own stall."""
    started: float = field(default_factory=time.monotonic)
    last_progress: float = field(default_factory=time.monotonic)
    last_count: float = field(default_factory=time.monotonic)
    """When `done` last grew."""

    @property
    def done_by_all(self) -> int:
        return self.done + self.done_by_peers

    def advance(self, amount: int = 1) -> None:
        if _is_in_background.get():
            return
        self.done += amount
        self.last_progress = time.monotonic()
        if amount:
            self.last_count = self.last_progress

    def seconds_left(self) -> float | None:
        fresh = self.done_by_all - self.done_at_start
        if self.total is None or fresh <= 0:
            return None
        now = time.monotonic()
        counted = self.last_count if self.done > self.done_at_start and not self.shared else now
        return max((counted - self.started) / fresh * (self.total - self.done_by_all) - (now - counted), 0)


@dataclass
class _Stopwatch:
    name: str = "starting"
    since: float = field(default_factory=time.monotonic)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def switch(self, name: str) -> str:
        now, earlier = time.monotonic(), self.name
        self.seconds[earlier] += now - self.since
        self.name, self.since = name, now
        return earlier


_phases, _stopwatch = [Phase("starting")], _Stopwatch()


def current() -> Phase:
    return _phases[-1]


def note_transfer() -> None:
    """Count bytes moved, or an answer from a store, as progress.

    Not during a step: uploads and prefetches go on behind one that is stuck.
    """
    if not (phase := current()).uses_step_timeout:
        phase.advance(0)


@contextmanager
def in_background() -> Iterator[None]:
    """Nothing that this thread does inside the block counts as progress. For work that no phase waits for."""
    token = _is_in_background.set(True)
    try:
        yield
    finally:
        _is_in_background.reset(token)


@contextmanager
def on_change(measure: Callable[[], object], action: Callable[[], object] = note_transfer) -> Iterator[None]:
    """While the block runs, a thread calls `action` whenever `measure` has changed. For calls that report nothing."""
    stopped = threading.Event()

    def poll(seen: object) -> None:
        while not stopped.wait(_POLL_SECONDS):
            if (now := measure()) != seen:
                seen = now
                action()

    threading.Thread(target=copy_context().run, args=(poll, measure()), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def step() -> int | None:
    """The step that is being trained or saved."""
    training = next((phase for phase in _phases if phase.name == TRAINING), None)
    return min(training.done + (training is current()), training.total or 0) if training else None


@contextmanager
def phase(
    name: str, total: int | None = None, *, done: int = 0, shared: bool = False, uses_step_timeout: bool = False
) -> Iterator[Phase]:
    """Declare work that may take long. It counts as stuck only when it stops advancing."""
    _phases.append(Phase(name, total, done, done_at_start=done, shared=shared, uses_step_timeout=uses_step_timeout))
    try:
        with timed(name):
            yield current()
    except BaseException as error:
        # The phase has ended by the time the error is handled, so record it on the error.
        vars(error).setdefault("during", (name, step()))
        raise
    finally:
        _phases.pop()
        current().advance(0)


@contextmanager
def timed(name: str) -> Iterator[None]:
    outer = _stopwatch.switch(name)
    try:
        yield
    finally:
        _stopwatch.switch(outer)


def seconds_spent(*, reset: bool = False) -> dict[str, float]:
    """The seconds spent in each phase, excluding the phases nested in it."""
    _stopwatch.switch(_stopwatch.name)
    spent = dict(_stopwatch.seconds)
    if reset:
        _stopwatch.seconds.clear()
    return spent


@contextmanager
def waiting() -> Iterator[None]:
    waiter = current()
    waiter.waiting = True
    try:
        yield
    finally:
        waiter.advance(0)
        waiter.waiting = False
