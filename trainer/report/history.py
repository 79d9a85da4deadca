"""What a run has logged, over all its starts."""

import math
from collections.abc import Sequence
from itertools import takewhile

from trainer.storage import Location
from trainer.storage.json_lines import Line, Lines

VALIDATION, SAMPLES = "validation.jsonl", "samples/index.jsonl"


class History:
    def __init__(self, root: Location, resume_from: int) -> None:
        kept = resume_from or -math.inf  # without a checkpoint, step 0 may be another config's
        self.metrics = Lines(root / "metrics.jsonl", kept)
        self.validations = Lines(root / VALIDATION, kept)
        self.samples = Lines(root / SAMPLES, kept)
        self.starts = Lines(root / "starts.jsonl")

    def flush(self) -> None:
        for lines in (self.metrics, self.validations, self.samples, self.starts):
            lines.flush()


def comparable(validations: Sequence[Line]) -> list[Line]:
    """The latest, as far back as they were measured alike."""
    return list(takewhile(lambda line: line["test"] == validations[-1]["test"], reversed(validations)))[::-1]


def best_of(validations: Sequence[Line]) -> Line | None:
    trained = (line for line in comparable(validations) if line["step"] and line["loss"] is not None)
    return min(trained, key=lambda line: line["loss"], default=None)
