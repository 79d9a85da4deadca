"""Remembers what files hold, by their stamps, so that an unchanged file is never read again.

The index is only a shortcut: without it the same keys come out, more slowly.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.base.concurrency import map_ahead
from trainer.base.digests import digest_bytes, digest_values
from trainer.cache.layout import Cache
from trainer.cache.tables import (
    BLOCK_ROWS,
    blocks_of_rows,
    open_parquet,
    rows_of_blocks,
    tables_to_bytes,
)
from trainer.families.loading.fingerprints import digest_whole_file
from trainer.storage import DiskError, LocalLocation, StorageError

log = logging.getLogger(__name__)

_VERSION = 2
"""Raise it when the same file would give other records. Every file is then read once more, and nothing is encoded."""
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
    seconds: float = 0
    """A video's length, or 0 for a still."""
    is_hdr: bool = False


class Indexed(NamedTuple):
    """What a file held while it had this stamp."""

    file: str
    stamp: str
    records: list[Record]


class FileIndex:
    """A log of immutable segments, so that any number of jobs can add to it at once. It is streamed, and not held."""

    def __init__(self, cache: Cache, kind: str) -> None:
        self._cache, self._folder = cache, cache.index / f"{kind}-{_VERSION}"
        self._unsaved: list[Indexed] = []
        self._unusable: set[str] = set()
        self._is_writable = True

    @classmethod
    def of_images(cls, cache: Cache) -> "FileIndex":
        return cls(cache, "images")

    def read(self) -> Iterator[Indexed]:
        """All that is known, oldest first. A file may come again, and then the later item counts."""
        return chain(self._read_segments(self._list_segments()), self._unsaved)

    def remember(self, file: str, stamp: str, records: list[Record]) -> None:
        if records:
            self._unsaved.append(Indexed(file, stamp, records))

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

    def _list_segments(self) -> list[str]:
        return [file.path for file in self._folder.files()]

    def _write_segment(self) -> None:
        segments = self._list_segments()
        merged = segments if len(segments) >= _MAX_SEGMENTS else []
        newest_first = chain(reversed(self._unsaved), self._read_segments(merged[::-1]))
        rows = ((file, stamp, *record) for file, stamp, records in _once_each(newest_first) for record in records)
        data = tables_to_bytes(blocks_of_rows(rows, _SCHEMA))
        (self._folder / f"{time.time_ns():020}-{digest_bytes(data)}.parquet").write(data)
        for segment in merged:
            (self._folder / segment).remove()
        self._unsaved.clear()

    def _read_segments(self, names: list[str]) -> Iterator[Indexed]:
        usable = (name for name in names if name not in self._unusable)
        for file in filter(None, map_ahead(self._open_segment, usable, threads=self._folder.parallel_reads)):
            rows = rows_of_blocks(file.iter_batches(BLOCK_ROWS, use_threads=False))
            for (name, stamp), own in groupby(rows, itemgetter(0, 1)):
                yield Indexed(name, stamp, [Record(*row[2:]) for row in own])

    def _open_segment(self, name: str) -> pq.ParquetFile | None:
        segment = self._folder / name
        try:
            return _verified(name, segment.read())
        except FileNotFoundError:  # another job has merged it
            pass
        except DiskError as error:
            log.warning("%s cannot be read: %s. The files that it described will be read again.", segment, error.reason)
        except (OSError, ValueError, pa.ArrowException):
            log.warning("%s is damaged. The files that it described will be read again.", segment)
            with suppress(StorageError):  # the cache may be read-only
                segment.remove()
        self._unusable.add(name)
        return None


class ModelIndex(FileIndex):
    """The hashes of models' files."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache, "models")
        self._digests = {(file, stamp): record.digest for file, stamp, (record, *_) in self.read()}

    def digest_of(self, path: Path) -> str:
        location = LocalLocation(path.resolve())
        info = location.info()
        file, stamp = digest_values(location.address), info.stamp if info else ""
        if (file, stamp) not in self._digests:
            self._digests[file, stamp] = digest = digest_whole_file(path)
            self.remember(file, stamp, [Record("", digest)])
        return self._digests[file, stamp]


def _once_each(items: Iterable[Indexed]) -> Iterator[Indexed]:
    seen: set[str] = set()
    for item in items:
        if item.file not in seen:
            seen.add(item.file)
            yield item


def _verified(name: str, data: bytes) -> pq.ParquetFile:
    """A segment that will decode to its end, so that no file gets only some of its records."""
    if not name.endswith(f"-{digest_bytes(data)}.parquet"):
        raise ValueError("it fails its checksum")
    return open_parquet(data)
