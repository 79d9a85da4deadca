"""The mean loss of each source, between two lines of the log."""

import numpy as np
from numpy.typing import NDArray

from trainer.cache.reader import CacheReader


class LossBySource:
    def __init__(self, reader: CacheReader) -> None:
        paths = [str(source["path"]) for source in reader.manifest.marker.recipe.sources]
        self._names = [path + f" ({number})" * (paths.count(path) > 1) for number, path in enumerate(paths)]
        self._sources, self._totals = reader.source_numbers, np.zeros((2, len(paths)))

    def add(self, samples: NDArray[np.intp], losses: NDArray[np.float32]) -> None:
        if self._sources is not None:
            usable = np.isfinite(losses) & (losses > 0)
            np.add.at(self._totals[0], sources := self._sources[samples[usable]], losses[usable])
            np.add.at(self._totals[1], sources, 1)

    def numbered(self, means: dict[str, float]) -> dict[int, float]:
        """The result of `take`, by each source's place in `data.sources` instead of its path."""
        return {self._names.index(name): mean for name, mean in means.items()}

    def take(self) -> dict[str, float]:
        """The means since the last call, of the sources that have had a sample."""
        (sums, counts), self._totals = self._totals.tolist(), np.zeros_like(self._totals)
        return {name: total / count for name, total, count in zip(self._names, sums, counts, strict=True) if count}
