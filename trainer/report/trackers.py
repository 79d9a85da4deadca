"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import io
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.config import Config, flatten, plain_config
from trainer.data.clips import VIDEO_EXTENSIONS
from trainer.data.clips.videos import pictures
from trainer.data.sources.base import extension, without_extension
from trainer.export.metadata import title_of
from trainer.extras import import_extra
from trainer.report.outlet import Outlet
from trainer.storage import LocalLocation, Location

_FRAMES_SHOWN = 5


def import_trackers(config: Config) -> None:
    for name in config.report.trackers:
        import_extra(name, name, f"report.trackers: {name}")


class Tracker:
    """An experiment tracker, which starts and works on a thread of its own."""

    def __init__(self, name: str, config: Config, root: Location, run_id: str, start: int) -> None:
        self.outlet, self._tracker = Outlet(f"The run in {name}"), _create(name, config, root, run_id, start)
        self._has_started = False
        self.outlet.submit(self._start)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._submit(lambda: self._tracker.log(dict(values), step=step))

    def log_images(self, step: int, files: Mapping[str, bytes]) -> None:
        def send() -> None:
            images = {f"samples/{without_extension(name)}": _pixels(name, data)[None] for name, data in files.items()}
            layout = {"dataformats": "NHWC"} if self._tracker.name == "tensorboard" else {}
            self._tracker.log_images(images, step=step, **layout)

        self._submit(send)

    def finish(self) -> None:
        self._submit(self._tracker.finish)

    def _start(self) -> None:
        self._tracker.start()
        self._has_started = True

    def _submit(self, call: Callable[[], object]) -> None:
        self.outlet.submit(lambda: self._has_started and call())


def _pixels(name: str, data: bytes) -> NDArray[np.uint8]:
    """An image, or some of a clip's frames side by side."""
    if extension(name) not in VIDEO_EXTENSIONS:
        return np.array(Image.open(io.BytesIO(data)))
    frames = list(pictures(io.BytesIO(data)))
    return np.hstack([frames[round(at)] for at in np.linspace(0, len(frames) - 1, _FRAMES_SHOWN)])


def _create(name: str, config: Config, root: Location, run_id: str, start: int) -> Any:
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
    return tracker
