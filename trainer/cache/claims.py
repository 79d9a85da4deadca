"""Which manifest each run relies on, so that pruning keeps it and a config finds its own again."""

import logging
from collections.abc import Iterator
from typing import Literal, NamedTuple

from trainer.base.digests import digest_values
from trainer.cache.layout import Cache
from trainer.cache.manifest import DamagedManifest, write_unless_equal
from trainer.cache.pointers import Pointer, read_pointer
from trainer.config import Config
from trainer.storage import DiskError, Location

log = logging.getLogger(__name__)

Use = Literal["preprocess", "train"]


class Claim(Pointer):
    output_dir: str
    name: str
    use: Use


class ClaimFile(NamedTuple):
    file: Location
    modified: float

    def read(self) -> Claim:
        return _read(self.file)


def record_claim(config: Config, use: Use, manifest_id: str) -> None:
    """A claim for preprocessing replaces that of the same `output_dir`. One for training replaces nothing.

    The run that trained on an earlier manifest may have been renamed, or have checkpoints from before it changed data.
    """
    output_dir = config.locate(config.output_dir).address
    claim = Claim(output_dir=output_dir, name=config.cache.name, use=use, manifest=manifest_id)
    name = digest_values(output_dir) if use == "preprocess" else digest_values(output_dir, manifest_id)
    write_unless_equal(Cache.of(config).claims / f"{name}-{use}.json", claim.to_bytes())


def own_claim(config: Config, use: Use) -> str | None:
    claim = _read_if_intact(_file(config, use))
    return claim.manifest if claim else None


def claim_files(cache: Cache) -> list[ClaimFile]:
    """The cache's claim files, the newest first."""
    files = sorted(cache.claims.files(), key=lambda file: -file.modified)
    return [ClaimFile(cache.claims / file.path, file.modified) for file in files]


def claimed_under(cache: Cache, name: str, use: Use | None = None) -> Iterator[str]:
    for file in claim_files(cache):
        if (claim := _read_if_intact(file.file)) and claim.name == name and use in (None, claim.use):
            yield claim.manifest


def _file(config: Config, use: Use) -> Location:
    return Cache.of(config).claims / f"{digest_values(config.locate(config.output_dir).address)}-{use}.json"


def _read_if_intact(file: Location) -> Claim | None:
    try:
        return _read(file)
    except FileNotFoundError:
        return None
    except (DamagedManifest, DiskError) as error:
        log.warning("Going on without a run's claim on its data. %s", error)
        return None


def _read(file: Location) -> Claim:
    try:
        return read_pointer(file, Claim)
    except ValueError:
        raise DamagedManifest(f"{file} is damaged. Delete it, and run its config's --phase preprocess.") from None
