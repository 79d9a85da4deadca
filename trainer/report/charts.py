"""The geometry of a line chart."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer.storage.json_files import Line

WIDTH, HEIGHT = 400, 150
_MAX_POINTS = 200
_TICKS = 4
_FEWEST_SMOOTHED = 8
_SMOOTHING_SHARE = 0.05  # of the points, as the standard deviation of the weights
_LEAST_SMOOTHING = 1.5  # points

Series = Sequence[tuple[int, float]]
"""Steps, each with its value."""


class Curve(NamedTuple):
    name: str
    number: int
    """Its place among all the series, empty ones too, so that a run has one colour in every chart."""
    points: list[tuple[float, float, str]]
    """Each point's x, y and tooltip."""
    trend: list[tuple[float, float]]
    """The x and y of the smoothed curve, if there is one."""


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def series_of(lines: Sequence[Line], key: str) -> Series:
    return [(line["step"], line[key]) for line in lines if isinstance(line.get(key), int | float)]


def chart_of(title: str, series: Mapping[str, Series], steps: int, *, smooth: bool = False) -> Chart | None:
    """The named series against the step. A long one is downsampled to the means of consecutive windows."""
    means = {name: _downsampled(own) for name, own in series.items() if own}
    if not (values := [value for own in means.values() for _, value in own]):
        return None
    lowest, highest = min(values), max(values)
    gap = _tick_step(highest - lowest if highest - lowest > 1e-5 * abs(highest) else abs(highest) or 1)
    first, last = math.floor(lowest / gap), math.floor(highest / gap) + 1

    def place(value: float) -> float:
        return round(HEIGHT * (last - value / gap) / (last - first), 1)

    def point(step: float, value: float) -> tuple[float, float, str]:
        return round(WIDTH * step / steps, 1), place(value), f"step {step:,.0f}: {value:.5g}"

    curves = []
    for number, name in enumerate(series):
        if own := means.get(name):
            trend = _smoothed(own) if smooth and len(own) >= _FEWEST_SMOOTHED else []
            curves.append(Curve(name, number, [point(*each) for each in own], [point(*each)[:2] for each in trend]))
    return Chart(
        title,
        curves,
        [(round(WIDTH * step / steps, 1), f"{step:,}") for step in range(0, steps + 1, math.ceil(_tick_step(steps)))],
        [(place(number * gap), f"{number * gap:.6g}") for number in range(first, last + 1)],
    )


def _downsampled(series: Series) -> list[tuple[float, float]]:
    windows = np.array_split(np.array(series, float), min(len(series), _MAX_POINTS))
    return [(window[-1, 0], window[:, 1].mean()) for window in windows]


def _smoothed(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Each value as a Gaussian mean of those on both sides of it. Unlike a moving average, that does not lag."""
    steps, values = np.array(points).T
    places = np.arange(len(points))
    width = max(_SMOOTHING_SHARE * len(points), _LEAST_SMOOTHING)
    weights = np.exp(-0.5 * ((places[:, None] - places) / width) ** 2)
    return list(zip(steps, weights @ values / weights.sum(axis=1), strict=True))


def _tick_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / _TICKS)
