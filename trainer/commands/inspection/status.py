"""What `steadytune status` tells of an output folder."""

from contextlib import suppress
from dataclasses import dataclass

from trainer.base.errors import UsageError
from trainer.checkpoint.folder import Checkpoints
from trainer.checkpoint.format import DamagedCheckpoint
from trainer.status import STATUS, State, Status, read_status
from trainer.storage import Location


@dataclass(frozen=True)
class RunStatus:
    state: State
    step: int
    steps: int | None
    saved_step: int | None
    """The step of the newest checkpoint."""
    skipped_steps: int
    """How many steps have changed nothing, because their gradient was not finite."""
    phase: str | None
    seconds_left: float | None
    message: str
    updated: float | None
    """When the run last wrote its status, as Unix time."""


def status_of(root: Location) -> RunStatus:
    checkpoints = Checkpoints(root / "checkpoints")
    status, saved = read_status(root), checkpoints.steps()
    if not (status := status or _from_checkpoints(checkpoints, saved)):
        raise UsageError(f"{root} has neither a readable {STATUS} nor a checkpoint. Give a run's output_dir.")
    newest = max(saved, default=None)
    step = max(status.step, newest or 0)
    told = status.model_dump(include={"state", "steps", "skipped_steps", "phase", "seconds_left", "message"})
    return RunStatus(step=step, saved_step=newest, updated=status.updated or None, **told)


def _from_checkpoints(checkpoints: Checkpoints, saved: list[int]) -> Status | None:
    for step in reversed(saved):
        with suppress(DamagedCheckpoint):
            marker = checkpoints.open(step).marker
            steps = marker.provenance.config["train"]["steps"]
            # Only a run that tests its weights marks its last checkpoint as finished.
            is_done = step in checkpoints.finished_steps() if marker.health else step == steps
            skipped = marker.tally.skipped_steps if marker.tally else 0
            message = f"This is judged from the checkpoints alone, since there is no readable {STATUS}."
            return Status(
                state="done" if is_done else "stopped", step=step, steps=steps, skipped_steps=skipped, message=message
            )
    return None
