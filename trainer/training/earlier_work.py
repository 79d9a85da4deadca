"""Moving work out of a run's way: the steps after a rewind's target, or an earlier run that has no checkpoint left."""

import logging
import re
from itertools import count

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.checkpoint.output import CALLBACKS_LOG, METRICS_LOG, SAMPLES_LOG, Output
from trainer.checkpoint.scores import VALIDATION_LOG
from trainer.config import Config
from trainer.export import EXPORT_NAMES
from trainer.export.card import CARD, card_step
from trainer.storage import Location
from trainer.storage.placing import move

log = logging.getLogger(__name__)

_UNFINISHED = "unfinished"
_RECORDS = (
    METRICS_LOG,
    VALIDATION_LOG,
    CALLBACKS_LOG,
    SAMPLES_LOG,
    "config.yaml",
    "config.resolved.yaml",
    "report.html",
)
_OF_A_STEP = re.compile(
    r"(?:checkpoints|export|samples)/step-(\d+)(?:-strength-[^/]+)?(?=/)|export/snapshots/.*-step-(\d+)\.safetensors"
)


def rewind(output: Output, step: int) -> None:
    """Make that step's checkpoint the newest. What came after it moves to `rewound/<N>/`."""
    later = _work_after(output, step)
    aside = _folder_for(output, "rewound")
    if (aside / _UNFINISHED).info() or any(path.startswith("checkpoints/") for path in later):
        _set_aside(output, later, aside)
        log.info("Rewound to step %d. What came after it is now in %s.", step, aside)


def set_earlier_run_aside(config: Config, output: Output, *, has_ended: bool) -> None:
    """For a run that begins in a folder without checkpoints: move the results that are there to `earlier/<N>/`.

    `has_ended` says that the folder's status was that of an ended run, whose logs count even if its exports are gone.
    """
    earlier = _work_after(output, -1)
    aside = _folder_for(output, "earlier")
    if not (has_ended or (aside / _UNFINISHED).info() or any(path.startswith("export/") for path in earlier)):
        return  # at most a start that ended before its first checkpoint
    needed = {
        "model.path": config.model.path,
        "lora.init_from": config.lora.init_from,
        "controlnet.init_from": config.controlnet.init_from,
    }
    for key, path in needed.items():
        address = path and f"{config.locate(path).address}/"
        if address and any(address.startswith(f"{(output.root / own).address}/") for own in earlier):
            raise UsageError(f"{key} is {path}, which this run's own exports would displace. Choose a new output_dir.")
    _set_aside(output, earlier, aside)
    log.warning(
        "%s holds an earlier run's results, but no checkpoint, so this run begins anew. Those results are now in %s.",
        *(output.root, aside),
    )


def _work_after(output: Output, step: int) -> list[str]:
    """The files and folders that belong to later steps, and the final export. The user's own files are left out."""
    root = output.root
    paths = {f"export/{name}" for name in EXPORT_NAMES if (output.export / name).exists()}
    if (output.export / CARD).info() and card_step((output.export / CARD).read()):
        paths.add(f"export/{CARD}")
    for top in ("checkpoints", "export", "samples"):
        matches = (_OF_A_STEP.match(f"{top}/{file.path}") for file in (root / top).files())
        paths |= {match[0] for match in matches if match and int(match[1] or match[2]) > step}
    return sorted(paths)


def _folder_for(output: Output, name: str) -> Location:
    """The numbered folder that a killed run was filling, or else the first that is free."""
    folders = (output.root / f"{name}/{number}" for number in count(1))
    return next(folder for folder in folders if (folder / _UNFINISHED).info() or not folder.files())


def _set_aside(output: Output, paths: list[str], aside: Location) -> None:
    """After a crash, doing this again completes it."""
    with activity.phase("moving earlier work aside", len(paths)) as phase:
        (aside / _UNFINISHED).write(b"")
        for name in _RECORDS:  # copied, since the run goes on with them
            if (output.root / name).info():
                (aside / name).write((output.root / name).read())
        for path in paths:
            move(output.root / path, aside / path)
            phase.advance()
        (aside / _UNFINISHED).remove()
