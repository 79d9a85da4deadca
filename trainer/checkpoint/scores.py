"""Validation losses, by which the best checkpoint is chosen."""

from collections.abc import Sequence
from itertools import takewhile

from trainer.storage.json_lines import Line

VALIDATION = "validation.jsonl"


def comparable(validations: Sequence[Line]) -> list[Line]:
    """The latest, as far back as they were measured alike."""
    return list(takewhile(lambda line: line["test"] == validations[-1]["test"], reversed(validations)))[::-1]


def best_of(validations: Sequence[Line]) -> Line | None:
    trained = (line for line in comparable(validations) if line["step"] and line["loss"] is not None)
    return min(trained, key=lambda line: line["loss"], default=None)
