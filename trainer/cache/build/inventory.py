"""Which entries a cache already holds, intact."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.base.errors import RunError
from trainer.base.text import count
from trainer.cache.claims import own_claim
from trainer.cache.layout import Cache
from trainer.cache.manifest import SCHEMAS, DamagedManifest, Manifest, list_shards, newest_manifest, open_manifest
from trainer.cache.plan.key_set import Keys, KeySet, as_keys, keys_of_column
from trainer.cache.shards import DamagedShard, Entry, find_damage, mark_suspect, read_entries
from trainer.cache.tables import table_of_rows
from trainer.config import Config
from trainer.storage import DiskError, StorageError

log = logging.getLogger(__name__)

_LACKING, _UNWANTED = -1, -2


class Inventory:
    """The wanted entries that exist. Shards are found by listing, so a killed run's or another job's count too."""

    def __init__(self, config: Config, wanted: KeySet) -> None:
        cache = Cache.of(config)
        self._cache, self.wanted = cache, wanted
        self._entries = SCHEMAS["entries"].empty_table()
        self._rows = np.full(len(wanted) + 1, _LACKING)
        """Each wanted key's row of `_entries`. The last is for all other keys, whose number is -1."""
        self._rows[-1] = _UNWANTED
        self.manifest: Manifest | None = None
        """The earlier manifest whose entries are preferred."""
        self.shards = list_shards(cache)
        self._suspects = {file.path for file in cache.suspects.files()}
        self._reported: set[str] = set()
        self._adopt_manifest(config)
        if len(self._entries) < len(wanted):
            self._read_headers(self.shards)

    def lacks(self, keys: Iterable[str]) -> NDArray[np.bool_]:
        """Whether each key is wanted and has no entry."""
        return self.lacks_numbers(self.wanted.numbers_of(as_keys(keys)))

    def lacks_numbers(self, numbers: NDArray[np.intp]) -> NDArray[np.bool_]:
        """`lacks`, for the keys' numbers in `wanted`."""
        return self._rows[numbers] == _LACKING

    def entries_of(self, keys: Keys) -> tuple[pa.Table, NDArray[np.intp]]:
        """A table of entries, and each key's row of it."""
        return self._entries, self._rows[self.wanted.numbers_of(keys)]

    def add(self, written: list[str]) -> None:
        if written:
            self.shards = list_shards(self._cache)
            self._read_headers(shard for shard in written if shard in self.shards)

    def check_still_there(self) -> None:
        if pruned := _shards_of(self._entries) - set(list_shards(self._cache)):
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
            if not manifest:
                return
            recorded, entries = manifest.shards(), manifest.table("entries")
            numbers = self.wanted.numbers_of(keys_of_column(manifest.table("keys")["key"]))
        except (DamagedManifest, DiskError):
            self._warn_once(name, damage)
            return
        # A shard never changes, so one whose stamp has changed was copied or was tampered with.
        self._suspects |= {info.shard for info in recorded if self.shards.get(info.shard, info) != info}
        trusted = pa.array(self.shards.keys() - self._suspects, pa.string())
        is_usable = (numbers >= 0) & pc.is_in(entries["shard"], trusted).to_numpy()
        self._entries = entries.filter(is_usable).cast(SCHEMAS["entries"])
        self._rows[numbers[is_usable]] = np.arange(len(self._entries))
        self._read_headers(_shards_of(entries.select(["shard"]).filter(numbers >= 0)) & self._suspects & {*self.shards})

    def _read_headers(self, shards: Iterable[str]) -> None:
        shards = sorted(shards)

        def new_entries() -> Iterator[Entry]:
            rows = itertools.count(len(self._entries))
            for entries in map_ahead(self._intact_entries, shards, threads=self._cache.root.parallel_reads):
                for number, entry in zip(self.wanted.numbers_of(as_keys(entries)), entries.values(), strict=True):
                    if self._rows[number] == _LACKING:
                        self._rows[number] = next(rows)
                        yield entry
                phase.advance()

        with activity.phase("checking shards", len(shards)) as phase:
            self._entries = pa.concat_tables([self._entries, table_of_rows(new_entries(), SCHEMAS["entries"])])

    def _intact_entries(self, shard: str) -> dict[str, Entry]:
        try:
            entries = read_entries(self._cache, shard)
            needed = dict(itertools.compress(entries.items(), self.lacks(entries)))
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


def _shards_of(entries: pa.Table) -> set[str]:
    return set(pc.unique(entries["shard"]).to_pylist())
