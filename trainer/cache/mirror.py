"""A bounded local copy of the entries that training has fetched.

It fills up and then stays as it is. Every epoch reads everything in a new order, so evicting would gain nothing.
"""

import errno
import fcntl
import logging
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.cache.manifest import Manifest
from trainer.cache.shards import Entry
from trainer.config.schema import CacheConfig
from trainer.families.loading.host_lock import host_lock
from trainer.storage import DiskError, LocalLocation, is_url, local_path

log = logging.getLogger(__name__)

_COUNTER_DIGITS = 20
_LOCK_SECONDS = 30
_POLL_SECONDS = 0.002


class Mirror:
    """The ranks of a host share one mirror, through a byte counter that they change under a lock."""

    def __init__(self, folder: Path, limit_bytes: int, shard_sizes: Mapping[str, int]) -> None:
        """Evicts other data sets' entries as needed to fit the shards in `shard_sizes`."""
        self._folder, self._limit = folder / "steadytune-mirror", limit_bytes
        self._is_writable = True
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Evicting may take minutes, and a host's ranks wait for that lock for as long as it advances.
            with (
                activity.phase("preparing the mirror"),
                host_lock(str(self._folder.resolve())),
                self._locked_counter() as counter,
            ):
                _write_count(counter, self._evict_for(shard_sizes))
        except TimeoutError as error:
            self._stop_writing(error)
        except OSError as error:
            raise UsageError(f"cache.mirror: cannot use {folder}: {error.strerror}. Choose another folder.") from None

    @classmethod
    def of(cls, config: CacheConfig, manifest: Manifest) -> Self | None:
        if config.mirror is None:
            return None
        if is_url(config.mirror):
            raise UsageError(f"cache.mirror should be a folder on this host's own disk, but is {config.mirror}.")
        return cls(local_path(config.mirror), int(config.mirror_gb * 1e9), {s.shard: s.size for s in manifest.shards()})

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
                used = self._read_count(counter) + sum(entry.sizes) - (file.stat().st_size if file.exists() else 0)
                if used <= self._limit:
                    _write_count(counter, used)
                    file.parent.mkdir(exist_ok=True)
                    file.write_bytes(b"".join(pieces))
        except (OSError, DiskError) as error:
            self._stop_writing(error)

    def _stop_writing(self, error: OSError | DiskError) -> None:
        if self._is_writable:
            self._is_writable = False
            reason = error.reason if isinstance(error, DiskError) else error.strerror
            log.warning("Cannot write to the mirror %s: %s. Training goes on from the cache.", self._folder, reason)

    def _read_count(self, counter: int) -> int:
        stored = os.pread(counter, 2 * _COUNTER_DIGITS, 0)
        if (digits := stored[:_COUNTER_DIGITS]).isdigit() and stored == _with_checksum(digits):
            return int(digits)
        log.warning("The mirror's byte count in %s is damaged, so its files are counted again.", self._folder)
        _write_count(counter, used := sum(file.size for file in LocalLocation(self._folder).files()))
        return used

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
                activity.current().advance(0)
        return used

    @contextmanager
    def _locked_counter(self) -> Iterator[int]:
        counter = os.open(self._folder / ".bytes", os.O_RDWR | os.O_CREAT)
        try:
            _lock(counter)
            yield counter
        finally:
            os.close(counter)


def _lock(counter: int) -> None:
    for _ in range(round(_LOCK_SECONDS / _POLL_SECONDS)):
        with suppress(BlockingIOError):
            return fcntl.flock(counter, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(errno.ETIMEDOUT, f"another run, perhaps a suspended one, has locked it for {_LOCK_SECONDS:g} s")


def _write_count(counter: int, value: int) -> None:
    os.ftruncate(counter, os.pwrite(counter, _with_checksum(b"%0*d" % (_COUNTER_DIGITS, value)), 0))


def _with_checksum(digits: bytes) -> bytes:
    return b"%s %08x" % (digits, zlib.crc32(digits))
