"""metrics.jsonl: one line for each logged step."""

import json
import logging
import math
import time
from concurrent.futures import Future
from typing import NamedTuple

from trainer import activity
from trainer.concurrency import Background
from trainer.report.console import SHOWN_BY_BAR, describe_time_left
from trainer.storage import LocalLocation, Location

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
        self._file, self._uploader = file, Background()
        self._upload: Future[None] | None = None
        lines = file.read().splitlines() if file.info() else []
        self._text = bytearray().join(line + b"\n" for line in lines if _step_of(line) <= resume_from)
        self._stored = 0
        self._store()

    def flush(self) -> None:
        if self._upload:
            self._upload.result()
        if self._stored < len(self._text):
            self._store()

    def write(self, metrics: StepMetrics) -> None:
        values = {key: value if math.isfinite(value) else None for key, value in metrics._asdict().items()}
        line = json.dumps(values | {"time": round(time.time(), 3)}).encode() + b"\n"
        if isinstance(self._file, LocalLocation):
            self._file.append(line)
        else:  # a store cannot append, and training should not wait for it
            self._text += line
            if self._upload is None or self._upload.done():
                self._upload = self._uploader.submit(self._store_until_current)

        phase = activity.current()
        phase.note = f"loss {metrics.loss:.4f}  {metrics.images_per_second:.1f} images/s"
        log.info(
            "Step %d/%d  %s  lr %.2e%s",
            *(metrics.step, phase.total, phase.note, metrics.lr, describe_time_left(phase)),
            extra=SHOWN_BY_BAR,
        )

    def _store(self) -> None:
        text = bytes(self._text)
        self._file.write(text)
        self._stored = len(text)

    def _store_until_current(self) -> None:
        while self._stored < len(self._text):
            self._store()


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError):  # cut off by a crash
        return math.inf
