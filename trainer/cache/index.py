"""Remembers what files hold, by their stamps, so that an unchanged file is never read again.

The index is only a shortcut: without it the same keys come out, more slowly.
"""

import logging
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from trainer.cache.layout import FILE_FORMAT, Cache
from trainer.cache.tables import rows_of_table, table_from_bytes, table_of_rows, table_to_bytes
from trainer.concurrency import map_ahead
from trainer.digests import digest_values
from trainer.families.loading.fingerprints import digest_whole_file
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)

_MAX_SEGMENTS = 32
_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "stamp": pa.string(),
        "member": pa.string(),
        "digest": pa.string(),
        "height": pa.int32(),
        "width": pa.int32(),
        "transparent": pa.bool_(),
        "caption": pa.large_string(),
        "problem": pa.string(),
    }
)


class Record(NamedTuple):
    """One image of a file."""

    member: str
    digest: str = ""
    height: int = 0
    width: int = 0
    transparent: bool = False
    caption: str | None = None
    problem: str | None = None


class FileIndex:
    """An index of immutable segments, read oldest first, so that any number of jobs can add to it at once."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, tuple[str, list[Record]]] = {}
        self._unsaved: set[str] = set()
        self._segments = [file.path for file in folder.files()]
        for found in map_ahead(_read_segment, map(folder.__truediv__, self._segments), threads=folder.parallel_reads):
            self._files |= found

    @classmethod
    def of_images(cls, cache: Cache) -> "FileIndex":
        return cls(cache.index / f"images-{FILE_FORMAT}")

    @classmethod
    def of_models(cls, cache: Cache) -> "FileIndex":
        return cls(cache.index / f"models-{FILE_FORMAT}")

    def recall(self, file: str, *stamps: str) -> list[Record] | None:
        stamp, records = self._files.get(file, (None, None))
        return records if stamp in stamps else None

    def remember(self, file: str, stamp: str, records: list[Record]) -> None:
        self._files[file] = stamp, records
        self._unsaved.add(file)

    def digest_of_model_file(self, path: Path) -> str:
        location = LocalLocation(path.resolve())
        info = location.info()
        file, stamp = digest_values(location.address), info.stamp if info else ""
        if records := self.recall(file, stamp):
            return records[0].digest
        digest = digest_whole_file(path)
        self.remember(file, stamp, [Record("", digest)])
        return digest

    def save(self) -> None:
        if not self._unsaved:
            return
        merged = self._segments if len(self._segments) >= _MAX_SEGMENTS else []
        files = self._files if merged else sorted(self._unsaved)
        rows = [(file, self._files[file][0], *record) for file in files for record in self._files[file][1]]
        name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.parquet"
        (self._folder / name).write(table_to_bytes(table_of_rows(rows, _SCHEMA)))
        for segment in merged:
            (self._folder / segment).remove()
        self._segments = [name] if merged else [*self._segments, name]
        self._unsaved.clear()


def _read_segment(segment: Location) -> dict[str, tuple[str, list[Record]]]:
    found: dict[str, tuple[str, list[Record]]] = {}
    with suppress(FileNotFoundError):  # another job has merged it
        data = segment.read()
        try:
            rows = rows_of_table(table_from_bytes(data, _SCHEMA.names))
        except (OSError, ValueError, pa.ArrowException):
            log.warning("%s is damaged. The files that it described will be read again.", segment)
            segment.remove()
            return {}
        for file, stamp, *record in rows:
            found.setdefault(file, (stamp, []))[1].append(Record(*record))
    return found
