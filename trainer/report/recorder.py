"""Recording a run's events on rank 0, for the log files, the trackers and the report."""

import json
import logging
import math
import uuid
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from trainer.base import activity
from trainer.cache.reader import CacheReader
from trainer.checkpoint.format import MARKER
from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import Score, best_of
from trainer.config import Config, dump_config
from trainer.report.console import SHOWN_BY_BAR, describe_time_left
from trainer.report.hardest import Hardest
from trainer.report.history import History, LoggedSample
from trainer.report.outlet import Outlet
from trainer.report.page import REFRESH_SECONDS, Page, Run
from trainer.report.sources import LossBySource
from trainer.report.status import EXIT_SECONDS, StatusWriter
from trainer.report.trackers import Tracker
from trainer.storage import StorageError, write_beside
from trainer.storage.json_files import Line, Lines

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 30  # for the trackers to upload the rest of a finished run


class StepMetrics(NamedTuple):
    step: int
    loss: float
    """The mean since the last line."""
    lr: float
    grad_norm: float
    images_per_second: float
    tflops: float
    """The model's TFLOP/s on each rank."""
    epoch: float
    samples: int
    """How many have been trained on so far."""
    skipped_steps: int
    """How many have changed nothing so far."""
    peak_memory_gb: float
    """The highest of any rank since it started."""


class Recorder:
    """No call waits for a log file, a tracker or the report, and none fails because of one."""

    def __init__(self, config: Config, run: Run, reader: CacheReader, status: StatusWriter) -> None:
        self._root, self._status, self.history = run.root, status, History(run.root, run.start)
        self._hardest, self._by_source = Hardest(reader.manifest.marker.samples), LossBySource(reader)
        self._noun = "clips" if config.data.frames else "images"
        self._logs = {lines: Outlet(str(lines.file)) for lines in self.history.logs}
        self._outlets = list(self._logs.values())

        starts = self.history.starts
        run_id = starts.lines[-1]["run"] if run.start and starts.lines else uuid.uuid4().hex
        resolved = dump_config(config).encode()
        name = _name_for_config(run, starts.lines)
        starts.add(
            step=run.start,
            run=run_id,
            ranks=run.ranks,
            strategy=config.distributed.strategy,
            config_file=name,
            config_checksum=zlib.crc32(resolved),
        )
        self._store_logs()
        config_outlet = Outlet(str(run.root / name))
        config_outlet.submit(partial((run.root / name).write, resolved))
        self._outlets.append(config_outlet)
        self._trackers = [Tracker(name, config, run.root, run_id, run.start) for name in set(config.report.trackers)]
        self._outlets += [tracker.outlet for tracker in self._trackers]

        self._page_outlet, self._is_page_stale = None, False
        if config.report.html:
            self._page = Page(config, run, reader, self.history, self._hardest)
            self._page_outlet = Outlet("report.html", self._write_page, REFRESH_SECONDS)
            self._outlets.append(self._page_outlet)
        self._refresh()
        status.on_end = self.close

    def close(self) -> None:
        """Write the last of everything, with the run's final state."""
        self._store_logs()
        self._refresh()
        for tracker in self._trackers:
            tracker.finish()
        Outlet.close_all(self._outlets, _CLOSE_SECONDS if self._status.current().state == "done" else EXIT_SECONDS)

    def sample_losses(self, samples: NDArray[np.intp], losses: NDArray[np.float32], times: NDArray[np.float32]) -> None:
        self._hardest.add(samples, losses, times)
        self._by_source.add(samples, losses)

    def skipped_steps(self, so_far: int) -> None:
        self._status.update(skipped_steps=so_far)

    def _track(self, step: int, values: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(step, values)

    def callback(self, step: int, name: str, values: Mapping[str, float]) -> None:
        """Record what a plug-in's callback has measured."""
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        self._add(self.history.callbacks, step=step, name=name, values=finite)
        self._track(step, values)

    def step(self, metrics: StepMetrics) -> None:
        values, by_source = metrics._asdict(), self._by_source.take()
        self._add(self.history.metrics, **values, **{"loss_by_source": by_source} if by_source else {})
        del values["step"]
        numbered = self._by_source.numbered(by_source)  # a tracker gets no path
        self._track(metrics.step, values | {f"loss_by_source/{number}": mean for number, mean in numbered.items()})
        phase = activity.current()
        is_first = not phase.note
        phase.note = f"loss {metrics.loss:.4f}  {metrics.images_per_second:.1f} {self._noun}/s"
        log.info(
            "Step %d/%d  %s  lr %.2e%s",
            *(metrics.step, phase.total, phase.note, metrics.lr, describe_time_left(phase)),
            extra=SHOWN_BY_BAR,
        )
        if is_first:
            self._status.update()
            self._refresh()

    def validation(self, score: Score) -> None:
        step, lines = score["step"], self.history.validations
        loss = math.nan if score["loss"] is None else score["loss"]
        self._add(lines, **score)
        self._track(step, {"validation_loss": loss})
        best = (best_of(lines.lines) or {}).get("step")
        remark = {step: ", the best so far", 0: ", no better than before training"}.get(best, "") if step else ""
        log.info("Step %d  validation loss %.5f%s", step, loss, remark)

    def samples(self, step: int, files: Mapping[LoggedSample, bytes]) -> None:
        for tracker in self._trackers:
            tracker.log_images(step, {image.file: data for image, data in files.items()})
        try:
            folder = self._root / f"samples/step-{step}"
            written = [image._replace(file=write_beside(folder, image.file, data)) for image, data in files.items()]
        except StorageError as error:
            log.warning("The run goes on without the samples of step %d. %s", step, error)
            return
        self._add(self.history.samples, step=step, images=[image.fields for image in written])
        self._refresh()

    def _add(self, lines: Lines, **values: object) -> None:
        lines.add(**values)
        self._logs[lines].submit(lines.store)

    def _store_logs(self) -> None:
        for lines, outlet in self._logs.items():
            outlet.submit(lines.store)

    def _refresh(self) -> None:
        if self._page_outlet and not self._is_page_stale:
            self._is_page_stale = True
            self._page_outlet.submit(self._write_page)

    def _write_page(self) -> None:
        self._is_page_stale = False
        page = self._page.render(self._status.current(), activity.seconds_spent())
        (self._root / "report.html").write(page.encode(errors="backslashreplace"))


def _name_for_config(run: Run, starts: Sequence[Line]) -> str:
    """config.yaml, unless the user has a file of that name, or has edited the one that an earlier start wrote."""
    names = chain(["config.yaml", "config.resolved.yaml"], (f"config.resolved-{number}.yaml" for number in count(2)))
    name = next(name for name in names if _may_replace(run, name, starts))
    if name != "config.yaml":
        log.info("%s is yours, so the resolved config is written to %s.", run.root / "config.yaml", name)
    return name


def _may_replace(run: Run, name: str, starts: Sequence[Line]) -> bool:
    file = run.root / name
    if not file.info():
        return True
    try:
        content = file.read()
    except StorageError:
        return False
    if (name, zlib.crc32(content)) in ((line.get("config_file"), line.get("config_checksum")) for line in starts):
        return True
    if run.start and starts and "config_file" not in starts[-1]:
        # Earlier releases recorded no checksum. Their file is the checkpoint's config, unless it has been edited.
        marker = Output(run.root).checkpoints.at(run.start) / MARKER
        stored = json.loads(marker.read())["provenance"]["config"]  # as it was written, before any upgrade
        return content == yaml.safe_dump(stored, sort_keys=False, allow_unicode=True).encode()
    return False
