"""`cache info`, `cache verify` and `cache prune`."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.cache.claims import claim_files, own_claim
from trainer.cache.compatibility import require_manifest
from trainer.cache.layout import Cache, id_in
from trainer.cache.manifest import MARKER, Manifest, newest_manifest, open_manifest
from trainer.cache.shards import DamagedShard, Entry, find_damage, mark_suspect, read_entries
from trainer.config import Config
from trainer.storage import DiskError, LocalLocation, Location

_SHARDS_IN_MEMORY = 4


@dataclass(frozen=True)
class DataSetInfo:
    manifest: str
    names: list[str]
    runs: list[str]
    """The `output_dir` of each run that relies on it."""
    family: str
    resolution: int
    samples: int
    skipped: int
    shards: int
    bytes: int


@dataclass(frozen=True)
class CacheInfo:
    path: str
    data_sets: list[DataSetInfo]
    shards: int
    bytes: int
    unused_bytes: int


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str


@dataclass(frozen=True)
class Verification:
    shards: int
    bytes: int
    damaged: list[Damage]


@dataclass(frozen=True)
class Pruning:
    manifests: int
    shards: int
    bytes: int
    kept_recent_shards: int


class _Reference(NamedTuple):
    """A name or a claim."""

    file: Location
    modified: float
    manifest: Manifest | None
    name: str | None = None
    run: str | None = None


def describe_cache(config: Config) -> CacheInfo:
    cache = _existing_cache(config)
    references, data_sets, used = _references(cache), [], set()
    for manifest in _manifests_of(references):
        own = [r for r in references if r.manifest == manifest]
        shards, recipe = manifest.shards(), manifest.marker.recipe
        used |= {info.shard for info in shards}
        data_sets.append(
            DataSetInfo(
                manifest.id,
                names=sorted({r.name for r in own if r.name}),
                runs=sorted({r.run for r in own if r.run}),
                family=recipe.family,
                resolution=recipe.resolution,
                samples=manifest.marker.samples,
                skipped=len(manifest.skipped()),
                shards=len(shards),
                bytes=sum(info.size for info in shards),
            )
        )
    sizes = {id_in(file.path): file.size for file in cache.shard_files()}
    unused = sum(size for shard, size in sizes.items() if shard not in used)
    return CacheInfo(str(cache), data_sets, len(sizes), sum(sizes.values()), unused)


def verify_cache(config: Config) -> Verification:
    """Read every byte that this config would train on, and mark what is damaged for the next preprocess."""
    newest = require_manifest(config)
    own = own_claim(config, "preprocess")
    entries: dict[str, dict[str, Entry]] = {}
    sizes: dict[str, int] = {}
    for manifest in filter(None, (newest, open_manifest(newest.cache, own) if own and own != newest.id else None)):
        for table in manifest.marker.tables:
            manifest.table(table)
        sizes |= {info.shard: info.size for info in manifest.shards()}
        for key, entry in manifest.entries().items():
            entries.setdefault(entry.shard, {})[key] = entry
    damaged = []
    with activity.phase("verifying shards", len(entries)) as phase:
        check = partial(_check_shard, newest.cache)
        for damage in map_ahead(check, sorted(entries.items()), threads=_SHARDS_IN_MEMORY):
            damaged += [damage] if damage else []
            phase.advance()
    return Verification(len(sizes), sum(sizes.values()), damaged)


def prune_cache(config: Config, *, forget: Collection[str], min_age_hours: float, dry_run: bool) -> Pruning:
    """Remove what no name and no run relies on. `forget` gives up names and runs first."""
    cache, cutoff = _existing_cache(config), time.time() - 3600 * min_age_hours
    # Listed before the references are read, so that nothing committed in between is taken for unused.
    shard_files, manifest_files = cache.shard_files(), cache.manifest_files()
    references = _references(cache)
    forgotten = _named(references, forget, config)
    kept = _manifests_of([reference for reference in references if reference not in forgotten])
    used = {info.shard for manifest in kept for info in manifest.shards()}

    written = {file.path.partition("/")[0]: file.modified for file in sorted(manifest_files, key=lambda f: f.modified)}
    committed = {file.path.partition("/")[0] for file in manifest_files if file.path.endswith(MARKER)}
    last_commit = max((reference.modified for reference in references), default=0)
    old_manifests = {
        manifest_id
        for manifest_id, modified in written.items()
        if modified < cutoff or (manifest_id in committed and modified <= last_commit)  # else it is being committed
    } - {manifest.id for manifest in kept}
    superseded = {shard for manifest_id in old_manifests for shard in _shards_of(cache, manifest_id)}

    # A recent shard that no manifest has ever named may be the work of a preprocess that has not finished.
    unused = [file for file in shard_files if id_in(file.path) not in used]
    old_shards = [file for file in unused if id_in(file.path) in superseded or file.modified < cutoff]
    if not dry_run:
        shards = [cache.shards / file.path for file in old_shards]
        suspects = {file.path for file in cache.suspects.files()} & {id_in(file.path) for file in old_shards}
        _remove([reference.file for reference in forgotten])
        _remove([cache.manifests / manifest_id for manifest_id in old_manifests])
        _remove(shards + [cache.suspects / shard for shard in suspects])
        if isinstance(cache.shards, LocalLocation):
            for prefix in cache.shards.path.glob("*/"):
                LocalLocation(prefix).remove_unfinished(before=cutoff)
    freed = sum(file.size for file in old_shards)
    return Pruning(len(old_manifests), len(old_shards), freed, len(unused) - len(old_shards))


def _existing_cache(config: Config) -> Cache:
    cache = Cache.of(config)
    if not cache.root.exists():
        raise UsageError(f"The cache {cache} is empty or absent. Run --phase preprocess first.")
    return cache


def _references(cache: Cache) -> list[_Reference]:
    """All names and claims. Raises if one is damaged, since nothing could then be called unused."""
    references = [
        _Reference(cache.names / file.path, file.modified, newest_manifest(cache, name), name=name)
        for file in cache.names.files()
        for name in [file.path.removesuffix(".json")]
    ]
    for file in claim_files(cache):
        claim = file.read()
        references.append(_Reference(*file, open_manifest(cache, claim.manifest), run=claim.output_dir))
    return references


def _manifests_of(references: list[_Reference]) -> list[Manifest]:
    return list({r.manifest.id: r.manifest for r in references if r.manifest}.values())


def _named(references: list[_Reference], labels: Collection[str], config: Config) -> list[_Reference]:
    named = []
    for label in labels:
        if not (matches := [r for r in references if label == r.name or config.locate(label).address == r.run]):
            known = sorted({r.name or r.run or "" for r in references})
            raise UsageError(f"--forget {label}: the cache has no such name or run, only {name_some(known, 12)}.")
        named += matches
    return named


def _shards_of(cache: Cache, manifest_id: str) -> list[str]:
    with suppress(UsageError):  # damaged, and about to go
        if manifest := open_manifest(cache, manifest_id):
            return [info.shard for info in manifest.shards()]
    return []


def _remove(locations: list[Location]) -> None:
    with activity.phase("removing", len(locations)) as phase:
        for _ in map_ahead(lambda location: location.remove(), locations, threads=8):
            phase.advance()


def _check_shard(cache: Cache, item: tuple[str, dict[str, Entry]]) -> Damage | None:
    shard, entries = item
    try:
        read_entries(cache, shard)
        if not (damaged := find_damage(cache, shard, entries)):
            return None
        problem = f"{count(len(damaged), 'entry fails its', 'entries fail their')} checksum"
    except FileNotFoundError:
        return Damage(str(cache.shard(shard)), "it is missing")
    except DamagedShard:
        problem = "its header is damaged"
    except DiskError as error:
        problem = f"it cannot be read: {error.reason}"
    mark_suspect(cache, shard)
    return Damage(str(cache.shard(shard)), problem)
