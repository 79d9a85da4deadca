"""A run's folder of checkpoints: finding the one to resume, committing a new one, and pruning the old.

Users keep things of their own here. Only a checkpoint's own files are ever removed, and only under its own name.
"""

import logging
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.base.errors import RunError, UsageError
from trainer.checkpoint.format import DIVERGED, GROUPS, MARKER, Checkpoint, DamagedCheckpoint, Marker
from trainer.storage import LocalLocation, Location
from trainer.storage.disk_errors import explaining

log = logging.getLogger(__name__)

SOUND = "sound"
"""An empty file in a checkpoint whose weights have been found sound. It is never marked as diverged after that."""
FINISHED = "finished"
"""An empty file in a checkpoint that a run has ended with, and found fit to export. It is never pruned."""
SCORE = "validation.json"

_TENSOR_FILE = re.compile(rf"({'|'.join(GROUPS)})-\d{{5,}}\.safetensors")


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.at(step))

    def steps(self) -> list[int]:
        """The fully saved steps that have not diverged."""
        return sorted(step for step, files in self._saved().items() if DIVERGED not in files)

    def resumable_steps(self) -> list[int]:
        """The steps that a resume may take, the newest first. Unlike `steps`, it reads the markers."""
        saved = self._saved()
        steps = (step for step, files in saved.items() if not files.get(DIVERGED) and not self._is_users(step))
        return sorted(steps, reverse=True)

    def finished_steps(self) -> set[int]:
        """The steps that are marked as finished."""
        return {step for step, files in self._saved().items() if FINISHED in files}

    def newest_intact(
        self, before: float = math.inf, will_load: Callable[[Marker], bool] | None = None
    ) -> Checkpoint | None:
        """The newest checkpoint that is neither damaged nor diverged.

        A run that resumes passes `will_load`, which says whether it will load that checkpoint. Only the marker is then
        checked here. Since such a run tests the weights, it also gets those whose divergence is in doubt.
        """
        saved = self._saved()
        is_any_damaged = any(DIVERGED not in files for step, files in saved.items() if step >= before)
        for step in sorted((step for step in saved if step < before), reverse=True):
            if _is_doubted(saved[step]) and will_load:
                if self._has_same_weights(step, max((earlier for earlier in saved if earlier < step), default=0)):
                    continue  # the steps that led to it were all skipped
            elif DIVERGED in saved[step]:
                log.warning("Passing over %s, whose weights have diverged.", self.at(step))
                continue
            if self._is_users(step):
                log.warning("Passing over %s, which is not the checkpoint of that step.", self.at(step))
                continue
            try:
                with activity.phase("checking the checkpoint"):
                    checkpoint = self.open(step)
                    if not (will_load and will_load(checkpoint.marker)):
                        checkpoint.verify()
                return checkpoint
            except DamagedCheckpoint as error:
                pass_over(error)
                is_any_damaged = True
        if is_any_damaged:
            raise UsageError(f"Every checkpoint in {self.folder} is damaged. Move that folder away to start afresh.")
        return None

    def mark(self, step: int, name: str) -> None:
        """Mark a checkpoint as `SOUND` or `FINISHED`."""
        if not (file := self.at(step) / name).info():
            file.write(b"")

    def mark_diverged(self, since: int, reason: str) -> int:
        """Mark the checkpoints from that step on, except sound ones. Returns the step that a resume takes now."""
        remaining = [0]
        for step, files in self._saved().items():
            if self._is_users(step) or files.get(DIVERGED):
                continue
            if step >= since and SOUND not in files:
                (self.at(step) / DIVERGED).write(reason.encode())
            else:
                remaining.append(step)
        return max(remaining)

    def is_proven(self, step: int) -> bool:
        """Whether the weights are marked as sound, or gave the finite gradient that led to a later checkpoint."""
        saved = self._saved()
        later = (other for other in saved if other > step and not self._is_users(other))
        return SOUND in saved[step] or any(self._has_same_weights(step, other) is False for other in later)

    def clear_doubts(self, up_to: int) -> None:
        """That step's weights are sound, and so are those that it was trained from."""
        for step, files in self._saved().items():
            if step <= up_to and _is_doubted(files) and not self._is_users(step):
                (self.at(step) / DIVERGED).remove()

    def clear_draft(self, step: int) -> None:
        if isinstance(self.folder, LocalLocation):
            self.at(step).draft().remove()
        elif self._is_users(step):  # in an object store, the draft is the checkpoint's own folder
            self._move_aside(step)
        else:
            self._remove(step)

    def commit(self, marker: Marker, draft: Location) -> None:
        """In an object store, `draft` is the checkpoint's own folder."""
        if missing := [name for name in marker.files if not (draft / name).info()]:
            raise RunError(
                f"Rank 0 cannot see {draft / missing[0]}, which another rank wrote. Earlier checkpoints stay."
            )
        (draft / MARKER).write(marker.encode())
        final = self.at(marker.step)
        if isinstance(final, LocalLocation) and isinstance(draft, LocalLocation):
            if final.path.is_symlink() or final.info() or self._is_users(marker.step):
                self._move_aside(marker.step)
            elif _holds_users_files(final):
                self._commit_among_users_files(marker, draft, final)
                return
        final.publish(draft)

    def keep_only(self, kept: Collection[int], up_to: int) -> None:
        """Remove every other checkpoint up to that step, also damaged, diverged and unfinished ones."""
        for step in sorted(self._own_files()):
            if step <= up_to and step not in kept and not self._is_users(step):
                self._remove(step)

    def _own_files(self) -> dict[int, dict[str, int]]:
        """The names and sizes of each step's files, without those that a user has put there."""
        found: dict[int, dict[str, int]] = {}
        for file in self.folder.files():
            match = re.fullmatch(r"step-([1-9]\d*)/(.*)", file.path)
            if match and _is_own(match[2]):
                found.setdefault(int(match[1]), {})[match[2]] = file.size
        return found

    def _saved(self) -> dict[int, dict[str, int]]:
        """On a disk the folder's name shows that a save is complete, and in an object store only the marker does."""
        is_renamed = isinstance(self.folder, LocalLocation)
        return {step: files for step, files in self._own_files().items() if is_renamed or MARKER in files}

    def _is_users(self, step: int) -> bool:
        """Whether the folder holds another step's checkpoint, which only a user can have given this name."""
        with suppress(DamagedCheckpoint):
            return self.open(step).marker.step != step
        return False

    def _has_same_weights(self, step: int, other: int) -> bool | None:
        """None if a marker is missing or damaged."""
        with suppress(DamagedCheckpoint):
            return self.open(step).weight_checksums == self.open(other).weight_checksums
        return None

    def _remove(self, step: int) -> None:
        folder = self.at(step)
        if isinstance(folder, LocalLocation):
            if folder.path.is_symlink():  # the user has moved it to another disk
                return
            if not _holds_users_files(folder):
                folder.remove()
                return
        (folder / MARKER).remove()  # first, so that it never outlasts a file that it lists
        own = [folder / file.path for file in folder.files() if _is_own(file.path)]
        list(map_ahead(lambda file: file.remove(), own, threads=folder.parallel_reads))

    def _commit_among_users_files(self, marker: Marker, draft: LocalLocation, final: LocalLocation) -> None:
        self._remove(marker.step)
        with explaining("write", final):
            for name in marker.files:
                (draft.path / name).rename(final.path / name)
        (final / MARKER).write(marker.encode())
        draft.remove()

    def _move_aside(self, step: int) -> None:
        folder = self.at(step)
        names = (self.folder / f"step-{step}-aside-{number}" for number in count(1))
        aside = next(name for name in names if not name.exists())
        if isinstance(folder, LocalLocation) and isinstance(aside, LocalLocation):
            with explaining("move", folder):
                folder.path.rename(aside.path)
        else:
            for file in folder.files():
                (aside / file.path).write((folder / file.path).read())
            self._remove(step)
        log.warning("%s was in the way of that step's checkpoint, and is now %s.", folder, aside)


def pass_over(error: DamagedCheckpoint) -> None:
    log.warning("Passing over a damaged checkpoint: %s.", error)


def _is_own(name: str) -> bool:
    return name in (MARKER, SCORE, SOUND, FINISHED, DIVERGED) or bool(_TENSOR_FILE.fullmatch(name))


def _holds_users_files(folder: LocalLocation) -> bool:
    """Unlike `files`, this sees hidden files and empty folders."""
    with explaining("list", folder):
        entries = {entry.name for entry in folder.path.glob("*")}
        half_written = {entry.name for entry in folder.path.glob(".*.partial")}
    return not all(map(_is_own, entries - half_written))


def _is_doubted(files: dict[str, int]) -> bool:
    """Earlier releases wrote the mark without a reason, and also where only train.precision was at fault."""
    return files.get(DIVERGED) == 0
