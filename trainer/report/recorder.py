"""Recording a run's events on rank 0, for the log files, the trackers and the report."""

import logging
import math
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple, Self

from trainer import activity
from trainer.cache.reader import CacheReader
from trainer.checkpoint.scores import Score, best_of
from trainer.concurrency import Background
from trainer.config import Config, dump_config
from trainer.report.console import SHOWN_BY_BAR, describe_time_left
from trainer.report.hardest import Hardest
from trainer.report.history import History
from trainer.report.page import Page, Run
from trainer.report.trackers import Trackers
from trainer.results import SampledImage

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PAGES = 30


class StepMetrics(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float
    images_per_second: float


class Recorder:
    def __init__(self, config: Config, run: Run, reader: CacheReader) -> None:
        (run.root / "config.yaml").write(dump_config(config).encode())
        self._root, self.history = run.root, History(run.root, run.start)
        starts = self.history.starts
        run_id = starts.lines[-1]["run"] if run.start and starts.lines else uuid.uuid4().hex
        self._trackers = Trackers(config, run.root, run_id, run.start)
        starts.add(step=run.start, run=run_id, ranks=run.ranks, strategy=config.distributed.strategy)
        self.hardest = Hardest(reader.manifest.marker.samples)
        self._page = Page(config, run, reader, self.history, self.hardest) if config.report.html else None
        self._writer, self._due = Background(), 0.0
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:  # a store or a tracker may be what has failed, and the exit must not wait for it
            Background().submit(self._trackers.close)
            return
        with activity.phase("writing the report"):
            self.history.flush()
            self._refresh()
            if self._writing:
                self._writing.result()
            self._trackers.close()

    def step(self, metrics: StepMetrics) -> None:
        values = metrics._asdict()
        self.history.metrics.add(**values)
        self._trackers.log(values.pop("step"), values)
        phase = activity.current()
        phase.note = f"loss {metrics.loss:.4f}  {metrics.images_per_second:.1f} images/s"
        log.info(
            "Step %d/%d  %s  lr %.2e%s",
            *(metrics.step, phase.total, phase.note, metrics.lr, describe_time_left(phase)),
            extra=SHOWN_BY_BAR,
        )
        if time.monotonic() > self._due and (self._writing is None or self._writing.done()):
            self._refresh()

    def validation(self, score: Score) -> None:
        step, lines = score["step"], self.history.validations
        loss = math.nan if score["loss"] is None else score["loss"]
        lines.add(**score)
        lines.flush()  # a resume looks here for the validations that are done
        self._trackers.log(step, {"validation_loss": loss})
        is_best = best_of(lines.lines) is lines.lines[-1]
        log.info("Step %d  validation loss %.5f%s", step, loss, ", the best so far" * is_best)

    def samples(self, step: int, pngs: Mapping[SampledImage, bytes]) -> None:
        for image, png in pngs.items():
            (self._root / f"samples/step-{step}" / image.file).write(png)
        self.history.samples.add(step=step, images=[vars(image) for image in pngs])
        self._trackers.log_images(step, {f"samples/{i.file.removesuffix('.png')}": png for i, png in pngs.items()})
        self._refresh()

    def _refresh(self) -> None:
        if self._page:
            self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES
            self._writing = self._writer.submit(self._write_page, self._page, activity.seconds_spent())

    def _write_page(self, page: Page, seconds: dict[str, float]) -> None:
        try:
            (self._root / "report.html").write(page.render(seconds).encode(errors="backslashreplace"))
        except Exception as error:  # a failed report must not end the run
            log.warning("report.html cannot be written, and stays as it is: %r", error)
            self._page = None
