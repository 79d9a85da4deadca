"""`checkpoint.start_from`: branching from another run's checkpoint, or rewinding to one of this run's."""

import logging
import re
from itertools import count

from trainer import activity
from trainer.checkpoint.format import DIVERGED, MARKER, Checkpoint, DamagedCheckpoint
from trainer.checkpoint.output import CALLBACKS_LOG, METRICS_LOG, SAMPLES_LOG, Output
from trainer.checkpoint.scores import VALIDATION_LOG
from trainer.config import Config, plain_config
from trainer.errors import UsageError
from trainer.storage import LocalLocation, Location
from trainer.storage.json_lines import Lines

log = logging.getLogger(__name__)

_UNFINISHED = "unfinished"
_CURVES = (METRICS_LOG, VALIDATION_LOG, CALLBACKS_LOG)
_LOGS = (*_CURVES, SAMPLES_LOG)
_OF_A_STEP = re.compile(
    r"(?:checkpoints|export|samples)/step-(\d+)(?:-strength-[^/]+)?(?=/)|export/snapshots/.*-step-(\d+)\.safetensors"
)


def starting_point(config: Config, newest: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint that `checkpoint.start_from` names, unless the run has gone on from it already."""
    if not (path := config.checkpoint.start_from):
        return None
    if newest and newest.marker.provenance.parsed_config().checkpoint.start_from == _as_stored(config):
        log.info("The run has gone on from checkpoint.start_from already, so it resumes from its newest checkpoint.")
        return None
    own, folder = Output.of(config).checkpoints, config.locate(path)
    if path.isdecimal():
        folder = own.at(int(path))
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


def start_from(config: Config, output: Output, step: int) -> None:
    """Make the starting point the output's newest checkpoint. After a crash, doing this again completes it."""
    path = config.checkpoint.start_from or ""
    source = output.checkpoints.at(step) if path.isdecimal() else config.locate(path)
    with activity.phase("starting from the checkpoint"):
        if source.address == output.checkpoints.at(step).address:
            _rewind(output, step)
        else:
            _branch(config, output, Checkpoint.open(source), path)


def _as_stored(config: Config) -> str:
    return str(plain_config(config)["checkpoint"]["start_from"])


def _branch(config: Config, output: Output, start: Checkpoint, path: str) -> None:
    """The checkpoint is copied, since its own run may prune it."""
    marker, step = start.marker.model_copy(deep=True), start.marker.step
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


def _rewind(output: Output, step: int) -> None:
    """What came after the step is set aside, and not deleted."""
    root, later = output.root, list[str]()
    for path in (f"{top}/{file.path}" for top in ("checkpoints", "export", "samples") for file in (root / top).files()):
        match = _OF_A_STEP.match(path)
        is_final_export = not match and re.match(r"export/(pipeline/|controlnet/|[^/]*$)", path)
        if is_final_export or (match and int(match[1] or match[2]) > step):
            later.append(path)
    folders = (root / f"rewound/{number}" for number in count(1))
    aside = next(folder for folder in folders if (folder / _UNFINISHED).info() or not folder.files())
    if not (aside.files() or any(path.startswith("checkpoints/") for path in later)):
        return
    (aside / _UNFINISHED).write(b"")
    for name in (name for name in _LOGS if (root / name).info()):
        _copy(root / name, aside / name)
    for path in sorted(later, key=lambda path: path.endswith(MARKER)):
        _move(root / path, aside / path)
    for emptied in {match[0] for path in later if (match := _OF_A_STEP.match(path))}:
        (root / emptied).remove()
    (aside / _UNFINISHED).remove()
    log.info("Rewound to step %d. What came after it is now in %s.", step, aside)


def _copy(source: Location, target: Location) -> None:
    target.write(source.read())
    activity.current().advance(0)


def _move(source: Location, target: Location) -> None:
    if isinstance(source, LocalLocation) and isinstance(target, LocalLocation):
        target.path.parent.mkdir(parents=True, exist_ok=True)
        source.path.rename(target.path)
    else:
        _copy(source, target)
        source.remove()
