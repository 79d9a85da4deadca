"""A run's log files, across all its restarts."""

import math
from typing import NamedTuple

from trainer.checkpoint.output import CALLBACKS_LOG, METRICS_LOG, SAMPLES_LOG
from trainer.checkpoint.scores import SCORE_FIELDS, VALIDATION_LOG
from trainer.storage import Location
from trainer.storage.json_files import Fields, Lines

SAMPLES_FIELDS: Fields = {"images": list}
CALLBACKS_FIELDS: Fields = {"name": str, "values": dict}
_NUMBER = int | float | None
METRICS_FIELDS: Fields = {"loss": _NUMBER, "lr": _NUMBER, "grad_norm": _NUMBER, "images_per_second": _NUMBER}
_STARTS_FIELDS: Fields = {"run": str, "ranks": int, "strategy": str}


class LoggedSample(NamedTuple):
    file: str
    prompt: str
    seed: int
    references: tuple[str, ...]
    target: str | None

    @property
    def fields(self) -> dict[str, object]:
        """Its entry in the log, which has `references` and `target` only for a pair."""
        return {name: value for name, value in self._asdict().items() if value not in ((), None)}


class History:
    def __init__(self, root: Location, resume_from: int) -> None:
        kept = resume_from or -math.inf  # without a checkpoint, step 0 may be another config's
        self.metrics = Lines(root / METRICS_LOG, METRICS_FIELDS, kept)
        self.validations = Lines(root / VALIDATION_LOG, SCORE_FIELDS, kept)
        self.samples = Lines(root / SAMPLES_LOG, SAMPLES_FIELDS, kept)
        self.starts = Lines(root / "starts.jsonl", _STARTS_FIELDS)
        self.callbacks = Lines(root / CALLBACKS_LOG, CALLBACKS_FIELDS, kept)
        self.logs = (self.metrics, self.validations, self.samples, self.starts, self.callbacks)
