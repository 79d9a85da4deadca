"""Keeping Python's garbage collector from rescanning a plan while it grows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Only young objects are collected inside the block, so short-lived cycles are still freed.

    A plan is millions of objects with no cycles, and each full collection would visit them all.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
