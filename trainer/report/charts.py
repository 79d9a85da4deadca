"""The geometry of a line chart, which charts.html.jinja draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer.storage.json_files import Line

WIDTH = 400
HEIGHT = 150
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
    """Its position among all the series, empty ones too. That picks its colour, so a run has the same in all charts."""
    points: list[tuple[float, float, str]]
    """Each point's x, y and tooltip."""
    trend: list[tuple[float, float]]
    """The x and y of the smoothed curve, if there is one."""


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    """Each tick's position and label."""
    y_ticks: list[tuple[float, str]]


def series_of(lines: Sequence[Line], key: str) -> Series:
    """The numbers that a log's lines have under this key, each with its step."""
    return [(line["step"], line[key]) for line in lines if isinstance(line.get(key), int | float)]


def chart_of(title: str, series: Mapping[str, Series], steps: int, *, smooth: bool = False) -> Chart | None:
    """A chart of the named series from step 0 to `steps`, or None if all are empty. `smooth` adds trend lines."""
    downsampled = {name: _downsampled(points) for name, points in series.items() if points}
    values = [value for points in downsampled.values() for _, value in points]
    if not values:
        return None

    # The y axis runs from the tick at or below the lowest value to the tick above the highest.
    lowest = min(values)
    highest = max(values)
    span = highest - lowest
    if span <= 1e-5 * abs(highest):  # a flat line, such as a constant learning rate
        span = abs(highest) or 1
    y_step = _tick_step(span)
    bottom_tick = math.floor(lowest / y_step)
    top_tick = math.floor(highest / y_step) + 1

    def x_of(step: float) -> float:
        return round(WIDTH * step / steps, 1)

    def y_of(value: float) -> float:
        return round(HEIGHT * (top_tick - value / y_step) / (top_tick - bottom_tick), 1)

    curves = []
    for number, name in enumerate(series):
        points = downsampled.get(name)
        if not points:
            continue
        smoothed = _smoothed(points) if smooth and len(points) >= _FEWEST_SMOOTHED else []
        drawn = [(x_of(step), y_of(value), f"step {step:,.0f}: {value:.5g}") for step, value in points]
        trend = [(x_of(step), y_of(value)) for step, value in smoothed]
        curves.append(Curve(name, number, drawn, trend))

    x_ticks = [(x_of(step), f"{step:,}") for step in range(0, steps + 1, math.ceil(_tick_step(steps)))]
    y_ticks = [(y_of(tick * y_step), f"{tick * y_step:.6g}") for tick in range(bottom_tick, top_tick + 1)]
    return Chart(title, curves, x_ticks, y_ticks)


def _downsampled(series: Series) -> list[tuple[float, float]]:
    """The series as the last step and the mean value of each of up to `_MAX_POINTS` consecutive windows."""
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
    """The smallest round number, such as 0.2 or 50, that divides the span into at most `_TICKS` parts."""
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / _TICKS)
