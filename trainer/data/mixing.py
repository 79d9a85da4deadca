"""Mixing sources by `share`: how often an epoch repeats each source."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_TOLERANCE = 0.01  # of each share
_MOST_PASSES = 100
_MOST_SAMPLES = 20_000_000  # beyond which a closer mix is not worth a longer shuffle


class Mix(NamedTuple):
    factors: NDArray[np.int64]
    """A factor on each source's repeats. It is whole, so that no image of a source is preferred to another."""
    passes: int
    """The smallest factor: the epochs that are shuffled as one."""


def mix(sizes: ArrayLike, shares: Sequence[float | None]) -> Mix:
    """`sizes` are the sources' samples with their repeats. Those without a share divide the rest by their sizes."""
    counts, given = np.asarray(sizes, float), np.array([share or 0.0 for share in shares])
    if not given.any():
        return Mix(np.ones(len(counts), np.int64), 1)
    free = np.where(given > 0, 0, counts)
    wanted = np.where(counts > 0, given + (1 - given.sum()) * free / max(free.sum(), 1), 0)
    wanted /= wanted.sum()
    rates = wanted / np.maximum(counts, 1)
    rates /= rates[rates > 0].min()
    for passes in range(1, _MOST_PASSES + 1):
        samples = (factors := np.round(rates * passes)) * counts
        if np.allclose(samples / samples.sum(), wanted, rtol=_TOLERANCE, atol=0) or samples.sum() > _MOST_SAMPLES:
            break
    return Mix(factors.astype(np.int64), passes)
