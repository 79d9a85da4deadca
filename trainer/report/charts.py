"""The geometry of a line chart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.storage.json_lines import Line

WIDTH, HEIGHT = 400, 150
_MAX_POINTS = 200
_TICKS = 4


class Chart(NamedTuple):
    title: str
    points: list[tuple[float, float, str]]
    """Each point's x, y and tooltip."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart_of(title: str, lines: Sequence[Line], key: str, steps: int) -> Chart | None:
    """The chart of `key` against the step. A long series is downsampled to the means of consecutive windows."""
    series = np.array([(line["step"], line[key]) for line in lines if line.get(key) is not None], float)
    if not len(series):
        return None
    means = [(part[-1, 0], part[:, 1].mean()) for part in np.array_split(series, min(len(series), _MAX_POINTS))]
    lowest, highest = min(value for _, value in means), max(value for _, value in means)
    gap = _tick_step(highest - lowest if highest - lowest > 1e-5 * abs(highest) else abs(highest) or 1)
    first, last = math.floor(lowest / gap), math.floor(highest / gap) + 1

    def place(value: float) -> float:
        return round(HEIGHT * (last - value / gap) / (last - first), 1)

    return Chart(
        title,
        [(round(WIDTH * step / steps, 1), place(value), f"step {step:,.0f}: {value:.5g}") for step, value in means],
        [(round(WIDTH * step / steps, 1), f"{step:,}") for step in range(0, steps + 1, math.ceil(_tick_step(steps)))],
        [(place(number * gap), f"{number * gap:.6g}") for number in range(first, last + 1)],
    )


def _tick_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / _TICKS)
