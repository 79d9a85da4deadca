"""Where each of a cache's files lies."""

import re
from dataclasses import dataclass
from typing import Self

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.storage import FileInfo, Location

FORMAT = 2
"""The newest cache format, which manifests carry."""
FILE_FORMAT = 1
"""The format of shards, names, claims and receipts. Raising it would rename every shard."""


@dataclass(frozen=True)
class Cache:
    root: Location

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.locate(config.cache_path))

    def __str__(self) -> str:
        return str(self.root)

    @property
    def shards(self) -> Location:
        return self.root / "shards"

    def shard(self, shard_id: str) -> Location:
        # Object stores limit the request rate for each prefix.
        return self.shards / f"{shard_id[:2]}/{shard_id}.safetensors"

    def shard_files(self) -> list[FileInfo]:
        """The shards, matched by their exact name pattern, since the folder may hold the user's own files too."""
        return [file for file in self.shards.files() if re.fullmatch(r"\w\w/[0-9a-f]{32}\.safetensors", file.path)]

    def manifest_files(self) -> list[FileInfo]:
        return [file for file in self.manifests.files() if re.fullmatch(r"[0-9a-f]{32}/\w+\.(json|parquet)", file.path)]

    @property
    def manifests(self) -> Location:
        return self.root / "manifests"

    @property
    def names(self) -> Location:
        return self.root / "names"

    @property
    def claims(self) -> Location:
        return self.root / "claims"

    @property
    def parts(self) -> Location:
        return self.root / "parts"

    @property
    def index(self) -> Location:
        return self.root / "index"

    @property
    def suspects(self) -> Location:
        return self.root / "suspects"


def id_in(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


def check_format(version: int, file: Location) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{file} has cache format {version}, and this release reads up to {FORMAT}. Upgrade SteadyTune."
        )
