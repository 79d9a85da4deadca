"""The density from which importance sampling draws timesteps' quantiles."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainer.training.data.order import QUANTILES

MOST_WEIGHT = 4
"""No sample's loss is weighted by more than this, or by less than its inverse."""
_BANDS = 32


@dataclass
class TimestepDensity:
    bands: list[float] = field(default_factory=list)
    """The density in equal bands of the quantile, with a mean of 1. Without any, it is uniform."""

    def fit(self, norms: NDArray[np.float64]) -> None:
        """Follow the gradient's RMS in equal bands, which minimises the variance (Katharopoulos and Fleuret 2018)."""
        if not (usable := np.isfinite(norms) & (norms > 0)).any():
            self.bands = [1.0]
            return
        centres, logs = (np.arange(len(norms)) + 0.5) / len(norms), np.log(norms[usable])
        smooth = np.convolve(np.pad(logs, 1, "reflect", reflect_type="odd"), [0.25, 0.5, 0.25], "valid")
        density = np.exp(np.interp((np.arange(_BANDS) + 0.5) / _BANDS, centres[usable], smooth) - smooth.max())
        for _ in range(100):
            density = np.clip(density / density.mean(), 1 / MOST_WEIGHT, MOST_WEIGHT)
        self.bands = (density / density.mean()).tolist()

    def draw(self, uniform: float) -> tuple[float, float]:
        """The quantile for a uniform number, and the weight that leaves the expected loss as it is."""
        if not self.bands:
            return uniform, 1.0
        number, edges = len(self.bands), np.cumsum([0, *self.bands]) / len(self.bands)
        quantile = min(int(np.interp(uniform, edges, np.linspace(0, 1, number + 1)) * QUANTILES), QUANTILES - 1)
        return quantile / QUANTILES, 1 / self.bands[quantile * number // QUANTILES]
