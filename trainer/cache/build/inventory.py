"""Which entries a cache already holds, intact."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress

from trainer import activity
from trainer.cache.claims import own_claim
from trainer.cache.layout import Cache
from trainer.cache.manifest import DamagedManifest, Manifest, list_shards, newest_manifest, open_manifest
from trainer.cache.shards import DamagedShard, Entry, find_damage, mark_suspect, read_entries
from trainer.concurrency import map_ahead
from trainer.config import Config
from trainer.errors import RunError
from trainer.storage import DiskError, StorageError
from trainer.text import count

log = logging.getLogger(__name__)


class Inventory:
    """The wanted entries that exist. Shards are found by listing, so a killed run's or another job's count too."""

    def __init__(self, config: Config, wanted: Collection[str]) -> None:
        cache = Cache.of(config)
        self._cache, self._wanted = cache, wanted
        self.entries: dict[str, Entry] = {}
        self.manifest: Manifest | None = None
        """The earlier manifest whose entries are preferred."""
        self.shards = list_shards(cache)
        self._suspects = {file.path for file in cache.suspects.files()}
        self._reported: set[str] = set()
        self._adopt_manifest(config)
        if len(self.entries) < len(wanted):
            self._read_headers(self.shards)

    def add(self, written: list[str]) -> None:
        if written:
            self.shards = list_shards(self._cache)
            self._read_headers(shard for shard in written if shard in self.shards)

    def check_still_there(self) -> None:
        if pruned := {entry.shard for entry in self.entries.values()} - set(list_shards(self._cache)):
            raise RunError(
                f"{count(len(pruned), 'shard')} of {self._cache} vanished while it was being filled, perhaps by "
                "`cache prune`. Run the same command again."
            )

    def _adopt_manifest(self, config: Config) -> None:
        """Prefer the manifest's entries to other copies, so that a resumed run trains on the very same bytes."""
        name, own, newest = config.cache.name, own_claim(config, "preprocess"), None
        damage = f"The manifest `{name}` of {self._cache} is damaged or unreadable, and is rebuilt from the shards."
        try:
            newest = newest_manifest(self._cache, name)
        except (DamagedManifest, DiskError):
            self._warn_once(name, damage)
        try:
            self.manifest = manifest = (own and open_manifest(self._cache, own)) or newest
            recorded, entries = (manifest.shards(), manifest.entries()) if manifest else ([], {})
        except (DamagedManifest, DiskError):
            self._warn_once(name, damage)
            return
        # A shard never changes, so one whose stamp has changed was copied or was tampered with.
        self._suspects |= {info.shard for info in recorded if self.shards.get(info.shard, info) != info}
        usable = {key: entry for key, entry in entries.items() if key in self._wanted and entry.shard in self.shards}
        self.entries = {key: entry for key, entry in usable.items() if entry.shard not in self._suspects}
        self._read_headers({entry.shard for entry in usable.values()} & self._suspects)

    def _read_headers(self, shards: Iterable[str]) -> None:
        shards = sorted(shards)
        with activity.phase("checking shards", len(shards)) as phase:
            for entries in map_ahead(self._intact_entries, shards, threads=self._cache.root.parallel_reads):
                for key, entry in entries.items():
                    self.entries.setdefault(key, entry)
                phase.advance()

    def _intact_entries(self, shard: str) -> dict[str, Entry]:
        try:
            entries = read_entries(self._cache, shard)
            needed = {key: entry for key, entry in entries.items() if key in self._wanted and key not in self.entries}
            # A copy that was cut short has an intact header.
            is_short = any(entry.offsets[-1] + entry.sizes[-1] > self.shards[shard].size for entry in needed.values())
            if not needed or not (shard in self._suspects or is_short):
                return needed
            damaged = find_damage(self._cache, shard, entries)
        except FileNotFoundError:  # pruned since it was listed
            return {}
        except DamagedShard as error:
            self._warn_once(shard, f"{error} What it held is encoded again.")
            return {}
        except DiskError as error:
            self._warn_once(shard, f"{self._cache.shard(shard)} cannot be read: {error.reason}. It is left out.")
            return {}
        if damaged:
            mark_suspect(self._cache, shard)
            what = count(len(damaged), "damaged entry", "damaged entries")
            self._warn_once(shard, f"{self._cache.shard(shard)} has {what}, to be encoded again.")
        else:
            with suppress(StorageError):  # the cache may be read-only
                (self._cache.suspects / shard).remove()
        return {key: entry for key, entry in needed.items() if key not in damaged}

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._reported:
            self._reported.add(subject)
            log.warning("%s", message)
