"""Mixing sources by `share`: how often an epoch repeats each source."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainer.config.schema import SourceConfig

SourceShare = float | Literal["class"] | None
"""A source's fraction of the samples. The sources marked "class" have half together, and None divides the rest."""

_TOLERANCE = 0.01  # of each share
_MOST_PASSES = 100
_MOST_SAMPLES = 20_000_000  # beyond which a closer mix is not worth a longer shuffle


class Mix(NamedTuple):
    factors: NDArray[np.int64]
    """A factor on each source's repeats. It is whole, so that no image of a source is preferred to another."""
    passes: int
    """The epochs that are shuffled as one."""


def shares_of(sources: Sequence[SourceConfig]) -> list[SourceShare]:
    """The shares that the user has set. If there are none, class images get as many samples as the subject."""
    if any(source.share for source in sources):
        return [source.share for source in sources]
    return ["class" if source.regularisation else None for source in sources]


def mix(sizes: ArrayLike, shares: Sequence[SourceShare]) -> Mix:
    """`sizes` are the sources' samples with their repeats. Those without a share divide the rest by their sizes."""
    counts = np.asarray(sizes, float)
    class_counts = np.where([share == "class" for share in shares], counts, 0)
    if class_counts.any() and (counts > class_counts).any():
        factors, _ = _mix_by_fractions(counts, class_counts / class_counts.sum() / 2)
        # An epoch stays one pass over the subject, so that more class images do not train it for longer.
        return Mix(factors, int(factors[counts > class_counts][0]))
    return _mix_by_fractions(counts, np.array([0.0 if share in (None, "class") else share for share in shares]))


def _mix_by_fractions(counts: NDArray[np.float64], given: NDArray[np.float64]) -> Mix:
    """`given` is 0 for a source without a share. An epoch is one pass over the source that is repeated least."""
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
