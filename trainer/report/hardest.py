"""Finding the images with the highest loss."""

import numpy as np
from numpy.typing import NDArray

_BINS = 20


class Hardest:
    """Each sample's loss relative to the mean at the same noise level, which affects a loss far more than the image."""

    def __init__(self, samples: int) -> None:
        self._sums, self._counts = np.zeros(samples), np.zeros(samples, np.int64)
        self._bin_sums, self._bin_counts = np.zeros(_BINS), np.zeros(_BINS, np.int64)

    def add(self, samples: NDArray[np.intp], losses: NDArray[np.float32], noise_levels: NDArray[np.float32]) -> None:
        """Record a batch: its sample indices, losses and noise levels (0 to 1), each of shape (batch,)."""
        usable = np.isfinite(losses) & (losses > 0)
        samples, losses = samples[usable], losses[usable]
        bins = np.minimum(noise_levels[usable] * _BINS, _BINS - 1).astype(np.intp)
        np.add.at(self._bin_sums, bins, losses)
        np.add.at(self._bin_counts, bins, 1)
        np.add.at(self._sums, samples, losses * self._bin_counts[bins] / self._bin_sums[bins])
        np.add.at(self._counts, samples, 1)

    def worst(self, most: int) -> list[tuple[int, float, int]]:
        """The hardest samples: each one's index, its loss as a multiple of the mean, and how often it was seen."""
        counts = self._counts.copy()  # the training loop keeps updating them
        seen = np.flatnonzero(counts)
        ratios = self._sums[seen] / counts[seen]
        return [(int(seen[i]), float(ratios[i]), int(counts[seen[i]])) for i in np.argsort(-ratios)[:most]]
