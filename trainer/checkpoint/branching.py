"""`checkpoint.start_from`: branching from another run's checkpoint, or rewinding to one of this run's."""

import logging
import re
from contextlib import suppress

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.checkpoint.format import DIVERGED, MARKER, Checkpoint, DamagedCheckpoint, Provenance
from trainer.checkpoint.output import CALLBACKS_LOG, METRICS_LOG, Output
from trainer.checkpoint.scores import VALIDATION_LOG
from trainer.config import Config, plain_config
from trainer.storage import Location
from trainer.storage.json_files import Lines

log = logging.getLogger(__name__)

_CURVES = (METRICS_LOG, VALIDATION_LOG, CALLBACKS_LOG)


def recorded_start(config: Config) -> Provenance | None:
    """The record of the checkpoint that the run will go on from. It reads only markers, and reports no damage."""
    checkpoints = Output.of(config).checkpoints
    folders = [checkpoints.at(step) for step in checkpoints.resumable_steps()]
    newest = _first_readable(folders)
    if not config.checkpoint.start_from or (newest and _has_gone_on(newest, config)):
        return newest
    return _first_readable([_named_folder(config)])


def _first_readable(folders: list[Location]) -> Provenance | None:
    for folder in folders:
        with suppress(DamagedCheckpoint):
            return Checkpoint.open(folder).marker.provenance
    return None


def _has_gone_on(newest: Provenance, config: Config) -> bool:
    return newest.parsed_config().checkpoint.start_from == _as_stored(config)


def _named_folder(config: Config) -> Location:
    path = config.checkpoint.start_from or ""
    return Output.of(config).checkpoints.at(int(path)) if path.isdecimal() else config.locate(path)


def starting_point(config: Config, newest: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint that `checkpoint.start_from` names, unless the run has gone on from it already."""
    if not config.checkpoint.start_from:
        return None
    if newest and _has_gone_on(newest.marker.provenance, config):
        log.info("The run has gone on from checkpoint.start_from already, so it resumes from its newest checkpoint.")
        return None
    own, folder = Output.of(config).checkpoints, _named_folder(config)
    if not (folder / MARKER).info():
        raise UsageError(
            f"checkpoint.start_from: {folder} is not a checkpoint, such as runs/a/checkpoints/step-400. "
            "A snapshot has no optimizer state: start from one with lora.init_from."
        )
    if (folder / DIVERGED).info():
        raise UsageError(f"checkpoint.start_from: the weights in {folder} have diverged. Choose an earlier step.")
    try:
        with activity.phase("checking the checkpoint"):
            (start := Checkpoint.open(folder)).verify()
    except DamagedCheckpoint as error:
        raise UsageError(f"checkpoint.start_from: {error}.") from None
    if newest and folder.address != own.at(start.marker.step).address:
        raise UsageError(
            f"checkpoint.start_from names another run's checkpoint, but {own.folder} has checkpoints of its own. "
            "For a new branch, choose a new output_dir. To resume, unset checkpoint.start_from."
        )
    return start


def is_rewind(config: Config, step: int) -> bool:
    """Whether `checkpoint.start_from` names the run's own checkpoint of that step."""
    return _named_folder(config).address == Output.of(config).checkpoints.at(step).address


def _as_stored(config: Config) -> str:
    return str(plain_config(config)["checkpoint"]["start_from"])


def branch(config: Config, output: Output) -> None:
    """Copy the checkpoint that `checkpoint.start_from` names into the output, since its own run may prune it."""
    path = config.checkpoint.start_from or ""
    start = Checkpoint.open(_named_folder(config))
    marker, step = start.marker.model_copy(deep=True), start.marker.step
    # Through `plain_config`, since an earlier release may have stored secrets that it did not recognise.
    marker.provenance.config = plain_config(marker.provenance.parsed_config())
    marker.provenance.config["checkpoint"]["start_from"] = _as_stored(config)
    if match := re.fullmatch(r"(.*)checkpoints/step-\d+/*", path):  # so that the curves begin at step 0
        for name in _CURVES:
            if (file := config.locate(match[1] or ".") / name).info():
                _copy(file, output.root / name)
                Lines(output.root / name, {}, step).store()
    output.checkpoints.clear_draft(step)
    draft = output.checkpoints.at(step).draft()
    for name in marker.files:
        _copy(start.folder / name, draft / name)
    output.checkpoints.commit(marker, draft)
    log.info("Branched from %s", start.folder)


def _copy(source: Location, target: Location) -> None:
    target.write(source.read())
    activity.current().advance(0)
