"""A run's folder of checkpoints: finding the one to resume, committing a new one, and pruning the old."""

import logging
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from trainer import activity
from trainer.checkpoint.format import DIVERGED, MARKER, Checkpoint, DamagedCheckpoint, Marker
from trainer.errors import RunError, UsageError
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.at(step))

    def steps(self) -> list[int]:
        """The fully saved steps that have not diverged.

        On a disk the folder's name shows that a save is complete, and in an object store only the marker does.
        """
        is_renamed = isinstance(self.folder, LocalLocation)
        found = self._files_by_step().items()
        return sorted(step for step, names in found if (MARKER in names or is_renamed) and DIVERGED not in names)

    def newest_intact(
        self, before: float = math.inf, will_load: Callable[[Marker], bool] = lambda _: False
    ) -> Checkpoint | None:
        """The newest sound checkpoint. Of one that the caller `will_load`, only the marker is checked here."""
        steps, found = self.steps(), self._files_by_step()
        for step in sorted((step for step in found if step < before), reverse=True):
            if DIVERGED in found[step]:
                log.warning("Passing over %s, whose weights have diverged.", self.at(step))
            elif step in steps:
                try:
                    with activity.phase("checking the checkpoint"):
                        if not will_load((checkpoint := self.open(step)).marker):
                            checkpoint.verify()
                    return checkpoint
                except DamagedCheckpoint as error:
                    pass_over(error)
        if steps:
            raise UsageError(f"Every checkpoint in {self.folder} is damaged. Move that folder away to start afresh.")
        return None

    def mark_diverged(self, since: int) -> None:
        """Mark the checkpoints from that step on, and earlier ones with the same weights. No resume takes them."""
        diverged: list[list[int]] = []
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpoint):
                weights = self.open(step).weight_checksums
                if step < since and weights not in diverged:
                    return
                diverged.append(weights)
                (self.at(step) / DIVERGED).write(b"")

    def clear_draft(self, step: int) -> None:
        _remove(self.at(step).draft())

    def commit(self, marker: Marker, draft: Location) -> None:
        """In an object store, `draft` is the checkpoint's own folder."""
        if missing := [name for name in marker.files if not (draft / name).info()]:
            raise RunError(
                f"Rank 0 cannot see {draft / missing[0]}, which another rank wrote. Earlier checkpoints stay."
            )
        (draft / MARKER).write(marker.encode())
        self.at(marker.step).publish(draft)

    def keep_only(self, kept: Collection[int], up_to: int) -> None:
        """Remove every other checkpoint up to that step, also damaged, diverged and unfinished ones."""
        for step in sorted(self._files_by_step()):
            if step <= up_to and step not in kept:
                _remove(self.at(step))

    def _files_by_step(self) -> dict[int, set[str]]:
        found: dict[int, set[str]] = {}
        for file in self.folder.files():
            if match := re.fullmatch(r"step-([1-9]\d*)/(.*)", file.path):
                found.setdefault(int(match[1]), set()).add(match[2])
        return found


def pass_over(error: DamagedCheckpoint) -> None:
    log.warning("Passing over a damaged checkpoint: %s.", error)


def _remove(folder: Location) -> None:
    if not isinstance(folder, LocalLocation):  # a store removes file by file, and the marker must not outlast one
        (folder / MARKER).remove()
    folder.remove()
