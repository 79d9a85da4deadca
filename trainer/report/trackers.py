"""Experiment trackers, through Accelerate's classes."""

import importlib
import io
import logging
import re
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
from trainer.storage.local import scratch_folder

_EXTRAS = ("tensorboard", "wandb", "mlflow")
_RUN_TAG = "steadytune_run"
_FRAMES_SHOWN = 5


def import_trackers(config: Config) -> None:
    for name in config.report.trackers:
        import_extra(name, name if name in _EXTRAS else None, f"report.trackers: {name}")


class Tracker:
    """An experiment tracker, which starts and works on a thread of its own."""

    def __init__(self, name: str, config: Config, root: Location, run_id: str, start: int) -> None:
        self.outlet, self._tracker = Outlet(f"The run in {name}"), _create(name, config, root, run_id, start)
        self._has_started, self._config, self._run_id, self._is_resuming = False, config, run_id, start > 0
        self.outlet.submit(self._start)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._submit(lambda: self._tracker.log(dict(values), step=step))

    def log_images(self, step: int, files: Mapping[str, bytes]) -> None:
        def send() -> None:
            images = {f"samples/{without_extension(file)}": _pixels(file, data)[None] for file, data in files.items()}
            if (name := self._tracker.name) == "mlflow":  # which takes files, and so plays clips too
                with scratch_folder() as folder:
                    for file, data in files.items():
                        (folder / file).write(data)
                    self._tracker.log_artifacts(str(folder.path), f"samples/step-{step}")
            elif name in ("aim", "clearml"):
                self._tracker.log_images({key: batch[0] for key, batch in images.items()}, step=step)
            elif hasattr(self._tracker, "log_images"):
                self._tracker.log_images(images, step=step, **{"dataformats": "NHWC"} if name == "tensorboard" else {})

        self._submit(send)

    def finish(self) -> None:
        self._submit(self._tracker.finish)

    def _start(self) -> None:
        tracker, is_new = self._tracker, self._tracker.name not in ("tensorboard", "wandb")
        if tracker.name == "mlflow" and not tracker.run_id:
            tracker.run_id = _mlflow_run(self._run_id) if self._is_resuming else None
            is_new = not tracker.run_id  # MLflow lets no parameter change
        tracker.start()
        self._has_started = True
        if tracker.name == "mlflow":
            importlib.import_module("mlflow").set_tag(_RUN_TAG, self._run_id)
        if is_new:
            values = flatten(plain_config(self._config)).items()
            tracker.store_init_configuration({re.sub(r"[^\w./ -]", "_", key): value for key, value in values})

    def _submit(self, call: Callable[[], object]) -> None:
        self.outlet.submit(lambda: self._has_started and call())


def _mlflow_run(run_id: str) -> str | None:
    """MLflow chooses its runs' ids itself, so ours is a tag."""
    query = {"filter_string": f"tags.{_RUN_TAG} = '{run_id}'", "search_all_experiments": True, "output_format": "list"}
    return next((run.info.run_id for run in importlib.import_module("mlflow").search_runs(**query)), None)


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
    elif name == "mlflow":
        tracker = tracking.MLflowTracker(config.report.project, run_name=title_of(config))
    elif name != "wandb":
        kind = tracking.LOGGER_TYPE_TO_CLASS[name]
        tracker = kind(config.report.project, *[folder] * kind.requires_logging_directory)
    else:
        run = {"id": run_id, "resume": "allow", "name": title_of(config), "config": flatten(plain_config(config))}
        settings = {"console": "off", "x_disable_meta": True}  # the metadata holds the command line and its secrets
        tracker = tracking.WandBTracker(config.report.project, dir=folder, settings=settings, **run)
    tracker.main_process_only = False  # only rank 0 comes here
    return tracker
