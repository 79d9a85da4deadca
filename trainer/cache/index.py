"""Remembers what files hold, by their stamps, so that an unchanged file is never read again.

The index is only a shortcut: without it the same keys come out, more slowly.
"""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from trainer.cache.layout import FILE_FORMAT, Cache
from trainer.cache.tables import rows_of_table, table_from_bytes, table_of_rows, table_to_bytes
from trainer.concurrency import map_ahead
from trainer.digests import digest_bytes, digest_values
from trainer.families.loading.fingerprints import digest_whole_file
from trainer.storage import DiskError, LocalLocation, Location, StorageError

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
        "assumed_encoding": pa.string(),
        "seconds": pa.float64(),
        "is_hdr": pa.bool_(),
    }
)


class Record(NamedTuple):
    """One image or video of a file."""

    member: str
    digest: str = ""
    height: int = 0
    width: int = 0
    transparent: bool = False
    caption: str | None = None
    problem: str | None = None
    assumed_encoding: str | None = None
    """The encoding that was guessed for its caption."""
    seconds: float = 0
    """A video's length, or 0 for a still."""
    is_hdr: bool = False


class FileIndex:
    """An index of immutable segments, read oldest first, so that any number of jobs can add to it at once."""

    def __init__(self, cache: Cache, kind: str) -> None:
        self._cache, self._folder = cache, (folder := cache.index / f"{kind}-{FILE_FORMAT}")
        self._files: dict[str, tuple[str, list[Record]]] = {}
        self._unsaved: set[str] = set()
        self._is_writable = True
        self._segments = [file.path for file in folder.files()]
        for found in map_ahead(_read_segment, map(folder.__truediv__, self._segments), threads=folder.parallel_reads):
            self._files |= found

    @classmethod
    def of_images(cls, cache: Cache) -> "FileIndex":
        return cls(cache, "images")

    @classmethod
    def of_models(cls, cache: Cache) -> "FileIndex":
        return cls(cache, "models")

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
        if not (self._unsaved and self._is_writable):
            return
        try:
            self._write_segment()
        except StorageError as error:
            if not self._cache.names.files():  # nothing here is complete, so the run would fail, only later
                raise
            self._is_writable = False
            log.info("Going on without saving the cache's index, which only saves time. %s", error)

    def _write_segment(self) -> None:
        merged = self._segments if len(self._segments) >= _MAX_SEGMENTS else []
        files = self._files if merged else sorted(self._unsaved)
        rows = [(file, self._files[file][0], *record) for file in files for record in self._files[file][1]]
        data = table_to_bytes(table_of_rows(rows, _SCHEMA))
        name = f"{time.time_ns():020}-{digest_bytes(data)}.parquet"
        (self._folder / name).write(data)
        for segment in merged:
            (self._folder / segment).remove()
        self._segments = [name] if merged else [*self._segments, name]
        self._unsaved.clear()


def _read_segment(segment: Location) -> dict[str, tuple[str, list[Record]]]:
    found: dict[str, tuple[str, list[Record]]] = {}
    try:
        for file, stamp, *record in _rows_of(segment):
            found.setdefault(file, (stamp, []))[1].append(Record(*record))
    except FileNotFoundError:  # another job has merged it
        pass
    except DiskError as error:
        log.warning("%s cannot be read: %s. The files that it described will be read again.", segment, error.reason)
    except (OSError, ValueError, pa.ArrowException):
        log.warning("%s is damaged. The files that it described will be read again.", segment)
        with suppress(StorageError):  # the cache may be read-only
            segment.remove()
    return found


def _rows_of(segment: Location) -> list[tuple]:
    data = segment.read()
    # Earlier releases put no hash in the name. Parquet's own checksums cover the values, but not what describes them.
    if (named := re.search(r"-([0-9a-f]{32})\.parquet$", str(segment))) and named[1] != digest_bytes(data):
        raise ValueError("it fails its checksum")
    table = table_from_bytes(data)
    if table.schema == pa.schema(list(_SCHEMA)[: _SCHEMA.get_field_index("assumed_encoding")]):
        rows = rows_of_table(table)
        doubtful = {file for file, _, *record in rows if _may_be_misread(Record(*record))}
        return [row for row in rows if row[0] not in doubtful]
    if table.schema not in (_SCHEMA, pa.schema(list(_SCHEMA)[: _SCHEMA.get_field_index("seconds")])):
        raise ValueError("it has other columns")
    return rows_of_table(table)


def _may_be_misread(record: Record) -> bool:
    """For the records of earlier releases, which noted no guessed encoding and gave a class's number as its name."""
    is_odd = re.search(r"[^ -~\n]|\A[-\d,\s]+\Z", record.caption or "")
    return bool(is_odd) or "caption" in (record.problem or "")
