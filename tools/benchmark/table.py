"""Medians, spreads and ratios, as Markdown."""

import statistics
from collections.abc import Sequence

Results = dict[str, list[dict[str, float]]]
"""Each candidate's figures, round by round."""


def print_table(results: Results, ratios: Sequence[str] = ()) -> None:
    """Print the results. Each label in `ratios` also gets its ratio to the first candidate, taken within each round."""
    results = {name: rounds for name, rounds in results.items() if rounds}
    labels = dict.fromkeys(label for rounds in results.values() for label in rounds[0])
    rows = [["", *results], ["---"] * (len(results) + 1)]
    for label in labels:
        columns = [[figures[label] for figures in rounds if label in figures] for rounds in results.values()]
        rows.append([label, *map(_summary, columns)])
        if label in ratios and len(columns) > 1:
            within = ([own / first for own, first in zip(column, columns[0], strict=False)] for column in columns[1:])
            rows.append([f"Against {next(iter(results))}", "", *map(_summary, within)])
    print("", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")


def _summary(values: Sequence[float]) -> str:
    if not values:
        return ""
    low, middle, high = map(_number, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
