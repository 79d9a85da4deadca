"""Overlapping I/O and decoding with the work that consumes them."""

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The number of cores that this process may run on, which under a scheduler is less than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """The items in lists of `size`, as `itertools.batched` gives them from Python 3.12 on."""
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


class Background:
    """Runs calls in order on one daemon thread, which unlike a pool's does not delay the exit of a failed run.

    The thread ends when it has run all calls and nothing refers to this object any more.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_run_calls, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False  # an exit handler may still submit a call

    @property
    def backlog(self) -> int:
        """The number of calls that have not begun yet."""
        return self._calls.qsize()

    def submit(self, function: Callable[..., Result], *args: object) -> Future[Result]:
        future = Future[Result]()
        self._calls.put(partial(_run_into, future, function, args))
        return future


def _run_calls(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # its arguments may be a checkpoint's tensors, which must not stay in memory until the next call


def _run_into(future: Future[Result], function: Callable[..., Result], args: tuple[object, ...]) -> None:
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int, ahead: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, but on threads. It computes up to `ahead` results, by default two a thread, before they are taken."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > (ahead or 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
