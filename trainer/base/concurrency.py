"""Overlapping I/O and decoding with the work that consumes them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import islice
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


class Background:
    """Runs calls one after another on daemon threads, which unlike a pool's do not delay the exit of a failed run."""

    def __init__(self) -> None:
        self._last: Future[Any] | None = None

    def submit(self, function: Callable[..., Result], *args: object) -> Future[Result]:
        earlier, future = self._last, Future[Result]()
        self._last = future

        def run() -> None:
            wait([earlier] if earlier else [])
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int, ahead: int | None = None
) -> Generator[Result, None, None]:
    """`map` on threads, in order, with at most `ahead` results held before the consumer takes them."""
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
