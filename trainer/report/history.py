"""A run's log files, across all its restarts."""

import math

from trainer.checkpoint.scores import VALIDATION_LOG
from trainer.storage import Location
from trainer.storage.json_lines import Lines

SAMPLES = "samples/index.jsonl"


class History:
    def __init__(self, root: Location, resume_from: int) -> None:
        kept = resume_from or -math.inf  # without a checkpoint, step 0 may be another config's
        self.metrics = Lines(root / "metrics.jsonl", kept)
        self.validations = Lines(root / VALIDATION_LOG, kept)
        self.samples = Lines(root / SAMPLES, kept)
        self.starts = Lines(root / "starts.jsonl")

    def flush(self) -> None:
        for lines in (self.metrics, self.validations, self.samples, self.starts):
            lines.flush()
