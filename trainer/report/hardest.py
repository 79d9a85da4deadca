"""Which images the model does worst on."""

import numpy as np
from numpy.typing import NDArray

_LEVELS = 20


class Hardest:
    """A loss depends far more on the noise level than on the image, so each counts against the usual at its level."""

    def __init__(self, samples: int) -> None:
        self._sums, self._counts = np.zeros(samples), np.zeros(samples, np.int64)
        self._level_sums, self._level_counts = np.zeros(_LEVELS), np.zeros(_LEVELS, np.int64)

    def add(self, samples: NDArray[np.intp], losses: NDArray[np.float32], levels: NDArray[np.float32]) -> None:
        """Levels go from 0 to 1."""
        usable = np.isfinite(losses) & (losses > 0)
        samples, losses = samples[usable], losses[usable]
        bins = np.minimum(levels[usable] * _LEVELS, _LEVELS - 1).astype(np.intp)
        np.add.at(self._level_sums, bins, losses)
        np.add.at(self._level_counts, bins, 1)
        np.add.at(self._sums, samples, losses * self._level_counts[bins] / self._level_sums[bins])
        np.add.at(self._counts, samples, 1)

    def worst(self, most: int) -> list[tuple[int, float, int]]:
        """Each sample's number, its loss as a multiple of the usual, and how often it has been seen."""
        counts = self._counts.copy()  # the loop goes on meanwhile
        seen = np.flatnonzero(counts)
        ratios = self._sums[seen] / counts[seen]
        return [(int(seen[i]), float(ratios[i]), int(counts[seen[i]])) for i in np.argsort(-ratios)[:most]]
