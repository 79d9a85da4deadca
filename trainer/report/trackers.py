"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import io
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from trainer.config import Config, flatten, plain_config
from trainer.errors import UsageError
from trainer.export.metadata import title_of
from trainer.extras import import_extra
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)


def import_trackers(config: Config) -> None:
    for name in config.report.trackers:
        import_extra(name, name, f"report.trackers: {name}")


class Trackers:
    """The run's experiment trackers. One that fails in mid-run is dropped, and the run continues."""

    def __init__(self, config: Config, root: Location, run_id: str, start: int) -> None:
        self._active = {name: _start(name, config, root, run_id, start) for name in set(config.report.trackers)}

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._each(lambda tracker: tracker.log(dict(values), step=step))

    def log_images(self, step: int, pngs: Mapping[str, bytes]) -> None:
        def send(tracker: Any) -> None:
            images = {name: np.array(Image.open(io.BytesIO(png)))[None] for name, png in pngs.items()}
            tracker.log_images(images, step=step, **({"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}))

        self._each(send)

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, call: Callable[[Any], None]) -> None:
        for name, tracker in list(self._active.items()):
            try:
                call(tracker)
            except Exception as error:
                log.warning("The tracker %s has failed, and gets no more of this run: %s", name, error)
                with suppress(Exception):
                    self._active.pop(name).finish()


def _start(name: str, config: Config, root: Location, run_id: str, start: int) -> Any:
    from accelerate import tracking

    tracking.logger = logging.getLogger(tracking.__name__)  # its own logger needs an Accelerator; we may have none
    folder = str(root.path) if isinstance(root, LocalLocation) else "."
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", folder, purge_step=start and start + 1)
    else:
        run = {"id": run_id, "resume": "allow", "name": title_of(config), "config": flatten(plain_config(config))}
        settings = {"console": "off", "x_disable_meta": True}  # the metadata holds the command line and its secrets
        tracker = tracking.WandBTracker(config.report.project, dir=folder, settings=settings, **run)
    tracker.main_process_only = False  # only rank 0 comes here
    try:
        tracker.start()
    except Exception as error:
        raise UsageError(f"report.trackers: {name} cannot start: {error}") from None
    return tracker
