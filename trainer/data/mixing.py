"""Mixing sources by `share`: how often an epoch repeats each source."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainer.config.schema import SourceConfig

SourceShare = float | Literal["class"] | None
"""A source's fraction of the samples. The sources marked "class" have half together, and None divides the rest."""

_TOLERANCE = 0.01  # of each share
_MAX_PASSES = 100
_MAX_SAMPLES = 20_000_000  # beyond which a closer mix is not worth a longer shuffle


class Mix(NamedTuple):
    factors: NDArray[np.int64]
    """A factor on each source's repeats. It is whole, so that no image of a source is preferred to another."""
    passes: int
    """How many epochs those repeats make up. Shares may need 1.5 repeats an epoch, which is 3 in 2 passes."""


def shares_of(sources: Sequence[SourceConfig]) -> list[SourceShare]:
    """The shares that the user has set. If there are none, class images get as many samples as the subject."""
    if any(source.share for source in sources):
        return [source.share for source in sources]
    return ["class" if source.regularisation else None for source in sources]


def mix(sizes: ArrayLike, shares: Sequence[SourceShare]) -> Mix:
    """The repeats that give each source its share. `sizes` has each source's number of samples, with its own repeats.

    The sources without a share divide the rest in proportion to their sizes.
    """
    counts = np.asarray(sizes, float)
    class_counts = np.where([share == "class" for share in shares], counts, 0)
    is_subject = counts > class_counts
    if class_counts.any() and is_subject.any():
        factors, _ = _mix_by_fractions(counts, class_counts / class_counts.sum() / 2)
        # An epoch stays one pass over the subject, so that more class images do not train it for longer.
        return Mix(factors, passes=int(factors[is_subject][0]))
    fractions = [0.0 if share in (None, "class") else share for share in shares]
    return _mix_by_fractions(counts, np.array(fractions))


def _mix_by_fractions(counts: NDArray[np.float64], fractions: NDArray[np.float64]) -> Mix:
    """`fractions` is 0 for a source without a share. An epoch is one pass over the source that is repeated least."""
    if not fractions.any():
        return Mix(np.ones(len(counts), np.int64), passes=1)
    unshared_counts = np.where(fractions > 0, 0, counts)
    parts_of_rest = (1 - fractions.sum()) * unshared_counts / max(unshared_counts.sum(), 1)
    wanted = np.where(counts > 0, fractions + parts_of_rest, 0)
    wanted /= wanted.sum()

    repeats_per_epoch = wanted / np.maximum(counts, 1)
    repeats_per_epoch /= repeats_per_epoch[repeats_per_epoch > 0].min()
    for passes in range(1, _MAX_PASSES + 1):
        factors = np.round(repeats_per_epoch * passes)
        samples = factors * counts
        is_close = np.allclose(samples / samples.sum(), wanted, rtol=_TOLERANCE, atol=0)
        if is_close or samples.sum() > _MAX_SAMPLES:
            break
    return Mix(factors.astype(np.int64), passes)
