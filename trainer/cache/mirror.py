"""A bounded local copy of the entries that training has fetched.

It fills up and then stays as it is. Every epoch reads everything in a new order, so evicting would gain nothing.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from trainer.cache.manifest import Manifest
from trainer.cache.shards import Entry
from trainer.config.schema import CacheConfig
from trainer.errors import UsageError
from trainer.storage import LocalLocation

log = logging.getLogger(__name__)

_COUNTER_DIGITS = 20


class Mirror:
    """The ranks of a host share one mirror, through a byte counter that they change under a lock."""

    def __init__(self, folder: Path, limit_bytes: int, shard_sizes: Mapping[str, int]) -> None:
        """Evicts other data sets' entries as needed to fit the shards in `shard_sizes`."""
        self._folder, self._limit = folder.expanduser() / "steadytune-mirror", limit_bytes
        self._is_writable = True
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._locked_counter() as counter:
                _write_count(counter, self._evict_for(shard_sizes))
        except OSError as error:
            raise UsageError(f"cache.mirror: cannot use {folder}: {error.strerror}.") from None

    @classmethod
    def of(cls, config: CacheConfig, manifest: Manifest) -> Self | None:
        if config.mirror is None:
            return None
        return cls(Path(config.mirror), int(config.mirror_gb * 1e9), {s.shard: s.size for s in manifest.shards()})

    def get(self, entry: Entry) -> list[bytes] | None:
        with suppress(OSError), self._file(entry).open("rb") as file:
            if entry.is_intact(pieces := list(map(file.read, entry.sizes))):
                return pieces
        return None

    def put(self, entry: Entry, pieces: list[bytes]) -> None:
        """Store an entry if it fits. The write is neither atomic nor synced, as `get` trusts only the checksums."""
        if not self._is_writable:
            return
        file = self._file(entry)
        try:
            with self._locked_counter() as counter:
                used = _read_count(counter) + sum(entry.sizes) - (file.stat().st_size if file.exists() else 0)
                if used <= self._limit:
                    _write_count(counter, used)
                    file.parent.mkdir(exist_ok=True)
                    file.write_bytes(b"".join(pieces))
        except OSError as error:
            self._is_writable = False
            log.warning(
                "Cannot write to the mirror %s: %s. Training goes on from the cache.", self._folder, error.strerror
            )

    def _file(self, entry: Entry) -> Path:
        return self._folder / entry.shard / str(entry.offsets[0])

    def _evict_for(self, shard_sizes: Mapping[str, int]) -> int:
        held: dict[str, int] = {}
        for file in sorted(LocalLocation(self._folder).files(), key=lambda file: file.modified):
            shard = file.path.partition("/")[0]
            held[shard] = held.get(shard, 0) + file.size
        used = sum(held.values())
        to_come = sum(size - held.get(shard, 0) for shard, size in shard_sizes.items())
        for shard in sorted(held, key=shard_sizes.__contains__):  # the other data sets' first, oldest first
            if used + (0 if shard in shard_sizes else to_come) > self._limit:
                shutil.rmtree(self._folder / shard, ignore_errors=True)
                used -= held[shard]
        return used

    @contextmanager
    def _locked_counter(self) -> Iterator[int]:
        counter = os.open(self._folder / ".bytes", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(counter, fcntl.LOCK_EX)
            yield counter
        finally:
            os.close(counter)


def _read_count(counter: int) -> int:
    return int(os.pread(counter, _COUNTER_DIGITS, 0) or 0)


def _write_count(counter: int, value: int) -> None:
    os.pwrite(counter, b"%0*d" % (_COUNTER_DIGITS, value), 0)
