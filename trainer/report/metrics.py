"""metrics.jsonl: one line for each logged step."""

import json
import logging
import math
import time
from typing import NamedTuple

from trainer import activity
from trainer.report.console import SHOWN_BY_BAR, describe_time_left
from trainer.storage import Location

log = logging.getLogger(__name__)


class StepMetrics(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float
    images_per_second: float


class MetricsLog:
    def __init__(self, file: Location, resume_from: int) -> None:
        """Drops the lines of steps that are about to be run again."""
        self._file = file
        lines = file.read().splitlines() if file.info() else []
        file.write(b"".join(line + b"\n" for line in lines if _step_of(line) <= resume_from))

    def write(self, metrics: StepMetrics) -> None:
        values = {key: value if math.isfinite(value) else None for key, value in metrics._asdict().items()}
        self._file.append(json.dumps(values | {"time": round(time.time(), 3)}).encode() + b"\n")

        phase = activity.current()
        phase.note = f"loss {metrics.loss:.4f}  {metrics.images_per_second:.1f} images/s"
        log.info(
            "Step %d/%d  %s  lr %.2e%s",
            *(metrics.step, phase.total, phase.note, metrics.lr, describe_time_left(phase)),
            extra=SHOWN_BY_BAR,
        )


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError):  # cut off by a crash
        return math.inf
