"""Checkpoints: fp32 tensors by parameter name, and a marker written last. They know nothing of ranks or strategy."""

import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from trainer import activity
from trainer.errors import RunError, UsageError
from trainer.storage import Location

log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "checkpoint.json"
_FILE_BYTES = 256 << 20  # bounds the host memory that saving and loading take

NamedTensors = Iterable[tuple[str, Tensor]]


class DamagedCheckpoint(RunError):
    pass


class Provenance(BaseModel):
    """What a run trains, and on what."""

    family: str
    denoiser: str
    """A fingerprint of the base weights."""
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
    files: dict[str, int]
    """Each file's CRC-32."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    marker: Marker

    def tensors(self, group: str) -> Iterator[tuple[str, Tensor]]:
        """`weights` by parameter name, or `optimizer` by `<parameter name>/<state>`."""
        for name in self.marker.files:
            if name.startswith(f"{group}-"):
                yield from safetensors.torch.load(self._read(name)).items()

    def verify(self) -> None:
        for name in self.marker.files:
            self._read(name)

    def _read(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read()
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{self.folder / name} is missing") from None
        if zlib.crc32(data) != self.marker.files[name]:
            raise DamagedCheckpoint(f"{self.folder / name} fails its checksum")
        activity.current().advance()
        return data


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def open(self, step: int) -> Checkpoint:
        file = self.at(step) / MARKER
        try:
            content = json.loads(file.read())
            if content["format"] > FORMAT:
                raise UsageError(f"{file} has format {content['format']}, from a later release. Upgrade SteadyTune.")
            return Checkpoint(self.at(step), Marker.model_validate(content))
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{file} is missing or damaged") from None

    def newest_intact(self) -> Checkpoint | None:
        steps = self._steps()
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

    def save(
        self, step: int, provenance: Provenance, groups: Mapping[str, NamedTensors], loss_scaler: dict[str, Any] | None
    ) -> None:
        files = {}
        with self.at(step).staged() as folder:
            for group, tensors in groups.items():
                for number, part in enumerate(_parts(tensors)):
                    name, data = f"{group}-{number:05}.safetensors", safetensors.torch.save(part)
                    (folder / name).write(data)
                    files[name] = zlib.crc32(data)
                    activity.current().advance()
            marker = Marker(step=step, provenance=provenance, loss_scaler=loss_scaler, files=files)
            (folder / MARKER).write(marker.model_dump_json(indent=2).encode())

    def keep_newest(self, count: int, up_to: int) -> None:
        """A later step than `up_to` can only be a damaged one, so it does not count as kept."""
        for step in [step for step in self._steps() if step <= up_to][:-count]:
            self.at(step).remove()

    def _steps(self) -> list[int]:
        matches = (re.match(r"step-([1-9]\d*)/", file.path) for file in self.folder.files())
        return sorted({int(match[1]) for match in matches if match})


def _parts(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        part[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part
