"""What this process is doing now, as a stack of phases.

Long work declares itself with `phase`, and calls `advance` as it goes. The progress bar and the watchdog read the
current phase from their own threads.
"""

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
    """A stretch of work, such as encoding images or training, and how far it has come."""

    name: str
    total: int | None = None
    done: int = 0
    done_at_start: int = 0
    """What an earlier start had done already, which says nothing about the speed of this one."""
    shared: bool = False
    """Whether other ranks work towards the same total."""
    done_by_peers: int = 0
    uses_step_timeout: bool = False
    """Whether the phase never pauses for long, so that `distributed.timeout` applies instead of `stall_timeout`."""
    note: str = ""
    """Text that the progress bar shows beside the count, such as the loss."""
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
        """Count finished units of work. `advance(0)` only tells the watchdog that the work is alive."""
        if _is_in_background.get():
            return
        self.done += amount
        self.last_progress = time.monotonic()
        if amount:
            self.last_count = self.last_progress

    def seconds_left(self) -> float | None:
        """The time left at the speed so far. None if the total is unknown, or nothing has been done yet."""
        newly_done = self.done_by_all - self.done_at_start
        if self.total is None or newly_done <= 0:
            return None
        now = time.monotonic()
        # Measuring up to the last count keeps the estimate from growing while a unit of work is under way.
        knows_last_count = self.done > self.done_at_start and not self.shared
        measured_until = self.last_count if knows_last_count else now
        seconds_each = (measured_until - self.started) / newly_done
        left_at_last_count = seconds_each * (self.total - self.done_by_all)
        return max(left_at_last_count - (now - measured_until), 0)


@dataclass
class _Stopwatch:
    name: str = "starting"
    since: float = field(default_factory=time.monotonic)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def switch(self, name: str) -> str:
        """Count the time from now on under `name`, and return the name that it was counted under until now."""
        now = time.monotonic()
        previous = self.name
        self.seconds[previous] += now - self.since
        self.name = name
        self.since = now
        return previous


_phases = [Phase("starting")]
_stopwatch = _Stopwatch()


def current() -> Phase:
    return _phases[-1]


def note_transfer() -> None:
    """Count bytes moved, or an answer from a store, as progress.

    It does not count during training, since uploads and prefetches go on behind a step that is stuck.
    """
    phase = current()
    if not phase.uses_step_timeout:
        phase.advance(0)


@contextmanager
def in_background() -> Iterator[None]:
    """Count nothing that this thread does inside the block as progress, because no phase waits for that work."""
    token = _is_in_background.set(True)
    try:
        yield
    finally:
        _is_in_background.reset(token)


@contextmanager
def on_change(measure: Callable[[], object], action: Callable[[], object] = note_transfer) -> Iterator[None]:
    """While the block runs, a thread calls `action` whenever the result of `measure` has changed.

    This gives progress to a library call that reports none, such as a download whose file can be seen to grow.
    """
    stopped = threading.Event()

    def poll(seen: object) -> None:
        while not stopped.wait(_POLL_SECONDS):
            measured = measure()
            if measured != seen:
                seen = measured
                action()

    threading.Thread(target=copy_context().run, args=(poll, measure()), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def step() -> int | None:
    """The number of the step that is being trained or saved. None outside training."""
    training = next((phase for phase in _phases if phase.name == TRAINING), None)
    if training is None:
        return None
    # A phase within training, such as saving, belongs to the step that has just been counted.
    number = training.done + 1 if training is current() else training.done
    return min(number, training.total or 0)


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
    """Count the block's time under `name` in `seconds_spent`, without starting a phase."""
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
    """Tell the watchdog that inside the block this rank waits for another one, and so is not stuck itself."""
    waiter = current()
    waiter.waiting = True
    try:
        yield
    finally:
        waiter.advance(0)
        waiter.waiting = False
