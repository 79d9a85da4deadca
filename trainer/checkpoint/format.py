"""Checkpoints: fp32 tensors by parameter name, and a marker written last. They know nothing of ranks or strategy."""

import json
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.base.errors import RunError, UsageError
from trainer.checkpoint import format1
from trainer.checkpoint.progress import Health, Tally
from trainer.config import Config
from trainer.config.mistakes import describe_mistakes
from trainer.config.schema import ModelConfig, ResolvedConfig
from trainer.storage import Location

if TYPE_CHECKING:  # `steadytune status` lists checkpoints, and should not wait for torch
    from torch import Tensor

log = logging.getLogger(__name__)

FORMAT = 2
MARKER = "checkpoint.json"
GROUPS = ("weights", "optimizer", "averaged")
DIVERGED = "diverged"
"""An empty file in a checkpoint whose weights gave a loss or gradient that was not finite."""

Relay = Callable[[Callable[[], bytes]], bytes]
"""A function that gives every rank a file's bytes, from a reader that may work on only one rank."""


def read_here(read: Callable[[], bytes]) -> bytes:
    return read()


class DamagedCheckpoint(RunError):
    pass


class Choices(BaseModel):
    """Who set which key when the run was last started. The next start can then tell what the user has changed."""

    own_keys: list[str]
    shipped_keys: list[str]
    shipped_configs: list[str]
    """The names of the shipped configs that the config was, or extended."""
    length: dict[str, int]
    """The keys that gave the run's length, such as `train.epochs`, before they were turned into steps."""


class Format1Split(BaseModel):
    """Format 1 did not list the held-out images. They are the first in the manifest's order."""

    with_near_copies: bool


class Validation(BaseModel):
    """What a run validates on."""

    split: list[str] = []
    """The samples that `validation.split` holds out, each by the cache key of its first latent."""
    content: str = ""
    """A hash of the images and captions of all held-out samples, with those of the sources for validation."""
    test: str = ""
    """An id that stays the same for as long as the validation losses can be compared."""


class Provenance(BaseModel):
    """What a run trains, and on what."""

    family: str
    denoiser: str
    """A fingerprint of the base weights."""
    commit: str | None = None
    """The base model's commit, if it is from the hub."""
    adapters: dict[str, int]
    """Each adapted layer's LoRA rank."""
    manifest: str
    dataset: str
    samples: int
    order_version: int
    validation: Annotated[Format1Split | Validation, Field(union_mode="left_to_right")]
    config: dict[str, Any]
    training_adapter: str | None = None
    """A hash of the file `model.training_adapter`."""
    shares: list[float | str | None] | None = None
    """Each source's share of the samples. None where a marker of format 1 names no sources."""
    scheduler: str | None = None
    """A hash of the scheduler's config, which sets the noise schedule. None in format 1."""
    choices: Choices | None = None
    """None in format 1."""

    def revision_of(self, model: ModelConfig) -> str | None:
        """The config's own revision, or else the commit that the run began on, which the hub may have left behind."""
        is_same_model = self.config["model"]["path"] == model.path
        return model.revision or (self.commit if is_same_model else None)

    def parsed_config(self) -> Config:
        """The run's config, without the keys that a later release has added."""
        try:
            return Config.model_validate(self.config, extra="ignore")
        except ValidationError as error:
            mistakes = describe_mistakes(error, "The checkpoint's config")
            raise UsageError(f"{mistakes}\nIt may be from a later release. Upgrade SteadyTune.") from None


class Marker(BaseModel):
    format: int = FORMAT
    step: int
    provenance: Provenance
    loss_scaler: dict[str, Any] | None
    optimizer_groups: list[dict[str, int | float]] = []
    """The optimizer's running values for each parameter group, such as Prodigy's `d`."""
    timestep_density: list[float] = []
    """That of `timesteps.sampling: importance`."""
    tally: Tally | None = None
    health: Health | None = None
    files: dict[str, int]
    """Each file's CRC-32."""

    def encode(self) -> bytes:
        content = json.loads(self.model_dump_json())
        return json.dumps(content | {"checksum": digest_values(content)}, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes, file: Location) -> Self:
        content = dict(json.loads(data))
        checksum = content.pop("checksum", None)
        version = content["format"]
        signed = [own for own in range(1, FORMAT + 1) if checksum == digest_values(content | {"format": own})]
        # A marker that is intact but for its version is damaged, and not from a later release.
        if version > FORMAT and not signed:
            raise UsageError(f"{file} has format {version}, from a later release. Upgrade SteadyTune.")
        if checksum is None and version == 1:  # the first release wrote none, but all its keys are known
            marker = cls.model_validate(format1.upgrade_marker(content), extra="forbid")
            ResolvedConfig.model_validate(marker.provenance.config, extra="ignore")
            return marker
        if version not in signed:
            raise DamagedCheckpoint(f"{file} fails its checksum")
        return cls.model_validate(format1.upgrade_marker(content) if version == 1 else content)


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    marker: Marker

    @classmethod
    def open(cls, folder: Location) -> Self:
        file = folder / MARKER
        try:
            return cls(folder, Marker.decode(file.read(), file))
        except (FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{file} is missing or damaged") from None

    def tensors(self, group: str, relay: Relay = read_here) -> Iterator[tuple[str, "Tensor"]]:
        """A group's tensors: `weights` or `averaged` by parameter name, or `optimizer` by `<parameter>/<state>`."""
        for name in self.files_of(group):
            yield from self.load(name, relay).items()
            activity.current().advance()

    def load(self, file: str, relay: Relay = read_here) -> dict[str, "Tensor"]:
        import safetensors.torch

        return dict(sorted(safetensors.torch.load(relay(partial(self._read, file))).items()))

    def files_of(self, group: str) -> list[str]:
        return [name for name in self.marker.files if name.startswith(f"{group}-")]

    def has(self, group: str) -> bool:
        return bool(self.files_of(group))

    @property
    def weight_checksums(self) -> list[int]:
        return [self.marker.files[name] for name in self.files_of("weights")]

    def damage_in(self, file: str) -> str | None:
        try:
            self._read(file)
        except DamagedCheckpoint as error:
            return str(error)
        return None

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
