"""Medians, spreads and ratios, as Markdown."""

import statistics
from collections.abc import Sequence

Results = dict[str, list[dict[str, float]]]
"""Each candidate's figures, round by round."""


def print_table(results: Results, ratios: Sequence[str] = ()) -> None:
    """Print the results. Each label in `ratios` also gets its ratio to the first candidate, taken within each round."""
    results = {name: rounds for name, rounds in results.items() if rounds}
    names = list(results)
    labels = dict.fromkeys(label for rounds in results.values() for label in rounds[0])
    rows = [["", *names], ["---"] * (len(names) + 1)]
    for label in labels:
        columns = [_column(rounds, label) for rounds in results.values()]
        rows.append([label, *map(_summary, columns)])
        first_column, *other_columns = columns
        if label in ratios and other_columns:
            cells = [_summary(_ratios(column, first_column)) for column in other_columns]
            rows.append([f"Against {names[0]}", "", *cells])

    print()
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()


def _column(rounds: list[dict[str, float]], label: str) -> list[float]:
    return [figures[label] for figures in rounds if label in figures]


def _ratios(values: list[float], baselines: list[float]) -> list[float]:
    return [value / baseline for value, baseline in zip(values, baselines, strict=False)]


def _summary(values: Sequence[float]) -> str:
    """The median with the range, as in `2 (1 to 4)`."""
    if not values:
        return ""
    low = _number(min(values))
    median = _number(statistics.median(values))
    high = _number(max(values))
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
