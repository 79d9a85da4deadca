"""Which manifest each run relies on, so that pruning keeps it and a config finds its own again."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic import BaseModel

from trainer.cache.layout import FILE_FORMAT, Cache, check_format
from trainer.cache.manifest import DamagedManifest, write_unless_equal
from trainer.config import Config
from trainer.digests import digest_values
from trainer.storage import Location

Use = Literal["preprocess", "train"]


class Claim(BaseModel):
    format: int = FILE_FORMAT
    output_dir: str
    name: str
    use: Use
    manifest: str


class ClaimFile(NamedTuple):
    file: Location
    modified: float

    def read(self) -> Claim:
        return _read(self.file)


def record_claim(config: Config, use: Use, manifest_id: str) -> None:
    """Replace this run's earlier claim. A run is identified by its `output_dir`."""
    output_dir = config.locate(config.output_dir).address
    claim = Claim(output_dir=output_dir, name=config.cache.name, use=use, manifest=manifest_id)
    write_unless_equal(_file(config, use), claim.model_dump_json().encode())


def own_claim(config: Config, use: Use) -> str | None:
    with suppress(FileNotFoundError, DamagedManifest):
        return _read(_file(config, use)).manifest
    return None


def claim_files(cache: Cache) -> list[ClaimFile]:
    """The cache's claim files, the newest first."""
    files = sorted(cache.claims.files(), key=lambda file: -file.modified)
    return [ClaimFile(cache.claims / file.path, file.modified) for file in files]


def claimed_under(cache: Cache, name: str, use: Use | None = None) -> Iterator[str]:
    for file in claim_files(cache):
        with suppress(FileNotFoundError, DamagedManifest):
            if (claim := file.read()).name == name and use in (None, claim.use):
                yield claim.manifest


def _file(config: Config, use: Use) -> Location:
    return Cache.of(config).claims / f"{digest_values(config.locate(config.output_dir).address)}-{use}.json"


def _read(file: Location) -> Claim:
    try:
        content = json.loads(file.read())
        check_format(content["format"], file)
        return Claim.model_validate(content)
    except (KeyError, TypeError, ValueError):
        raise DamagedManifest(f"{file} is damaged. Delete it, and run its config's --phase preprocess.") from None
