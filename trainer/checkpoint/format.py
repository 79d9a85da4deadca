"""Checkpoints: fp32 tensors by parameter name, and a marker written last. They know nothing of ranks or strategy."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from trainer import activity
from trainer.errors import RunError, UsageError
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "checkpoint.json"

Relay = Callable[[Callable[[], bytes]], bytes]
"""A function that gives every rank a file's bytes, from a reader that may work on only one rank."""


def read_here(read: Callable[[], bytes]) -> bytes:
    return read()


class DamagedCheckpoint(RunError):
    pass


class Provenance(BaseModel):
    """What a run trains, and on what."""

    family: str
    denoiser: str
    """A fingerprint of the base weights."""
    adapters: dict[str, int]
    """Each adapted layer's LoRA rank."""
    manifest: str
    dataset: str
    samples: int
    order_version: int
    config: dict[str, Any]


class Marker(BaseModel):
    format: int = FORMAT
    step: int
    provenance: Provenance
    loss_scaler: dict[str, Any] | None
    optimizer_groups: list[dict[str, int | float]] = []
    """The optimizer's running values for each parameter group, such as Prodigy's `d`."""
    files: dict[str, int]
    """Each file's CRC-32."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    marker: Marker

    @classmethod
    def open(cls, folder: Location) -> Self:
        file = folder / MARKER
        try:
            content = json.loads(file.read())
            if content["format"] > FORMAT:
                raise UsageError(f"{file} has format {content['format']}, from a later release. Upgrade SteadyTune.")
            return cls(folder, Marker.model_validate(content))
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{file} is missing or damaged") from None

    def tensors(self, group: str, relay: Relay = read_here) -> Iterator[tuple[str, Tensor]]:
        """A group's tensors: `weights` or `averaged` by parameter name, or `optimizer` by `<parameter>/<state>`."""
        for name in self.marker.files:
            if name.startswith(f"{group}-"):
                yield from sorted(safetensors.torch.load(relay(partial(self._read, name))).items())
                activity.current().advance()

    def has(self, group: str) -> bool:
        return any(name.startswith(f"{group}-") for name in self.marker.files)

    def verify(self) -> None:
        for name in self.marker.files:
            self._read(name)
            activity.current().advance()

    def _read(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read()
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{self.folder / name} is missing") from None
        if zlib.crc32(data) != self.marker.files[name]:
            raise DamagedCheckpoint(f"{self.folder / name} fails its checksum")
        return data


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.at(step))

    def steps(self) -> list[int]:
        """The fully saved steps. On a disk the folder's name shows that, and in an object store only the marker."""
        is_renamed = isinstance(self.folder, LocalLocation)
        return sorted(step for step, has_marker in self._found().items() if has_marker or is_renamed)

    def newest_intact(self) -> Checkpoint | None:
        steps = self.steps()
        for step in reversed(steps):
            try:
                with activity.phase("checking the checkpoint"):
                    checkpoint = self.open(step)
                    checkpoint.verify()
                return checkpoint
            except DamagedCheckpoint as error:
                log.warning("Passing over a damaged checkpoint: %s.", error)
        if steps:
            raise UsageError(f"Every checkpoint in {self.folder} is damaged. Move that folder away to start afresh.")
        return None

    def clear_draft(self, step: int) -> None:
        _remove(self.at(step).draft())

    def commit(self, marker: Marker) -> None:
        draft = self.at(marker.step).draft()
        if missing := [name for name in marker.files if not (draft / name).info()]:
            raise RunError(
                f"Rank 0 cannot see {draft / missing[0]}, which another rank wrote. Earlier checkpoints stay."
            )
        (draft / MARKER).write(marker.model_dump_json(indent=2).encode())
        self.at(marker.step).publish()

    def keep_newest(self, count: int, up_to: int, damaged: Collection[int], best: int | None = None) -> None:
        """Keep only the best checkpoint and the newest `count`. Damaged and unfinished ones do not count."""
        found = {step: has_marker for step, has_marker in self._found().items() if step <= up_to}
        good = sorted(step for step, has_marker in found.items() if has_marker and step not in damaged)
        for step in sorted(set(found) - {*good[-count:], best}):
            _remove(self.at(step))

    def _found(self) -> dict[int, bool]:
        found: dict[int, bool] = {}
        for file in self.folder.files():
            if match := re.fullmatch(r"step-([1-9]\d*)/(.*)", file.path):
                found[int(match[1])] = found.get(int(match[1]), False) or match[2] == MARKER
        return found


def _remove(folder: Location) -> None:
    if not isinstance(folder, LocalLocation):  # a store removes file by file, and the marker must not outlast one
        (folder / MARKER).remove()
    folder.remove()
