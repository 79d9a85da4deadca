"""Copying rank 0's data set to the other ranks, where hosts have disks of their own."""

import logging
from contextlib import suppress

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.base.text import count, name_some, size
from trainer.cache.claims import claimed_under, record_claim
from trainer.cache.compatibility import find_missing_shards
from trainer.cache.layout import Cache
from trainer.cache.manifest import (
    MARKER,
    DamagedManifest,
    Manifest,
    ShardInfo,
    newest_manifest,
    open_manifest,
    point_name_at,
)
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.health.preflight import require_agreement
from trainer.cluster.visibility import ranks_sharing
from trainer.config import Config
from trainer.parallel.group import Group
from trainer.storage import LocalLocation, Location, StorageError

log = logging.getLogger(__name__)


def obtain_manifest(config: Config, group: Group, manifest_id: str, dataset: str) -> Manifest:
    """Every rank calls this. On each host without the data set, one rank fetches the missing shards from rank 0."""
    control, cache = group.control, Cache.of(config)
    sharing = ranks_sharing(control, cache.root)
    own = open_manifest(cache, manifest_id) if control.rank in sharing else _complete_copy(config, manifest_id, dataset)
    without_data = [rank for rank, has_it in enumerate(control.all_gather(own is not None, bool)) if not has_it]
    if unreadable := set(without_data) & set(sharing):
        raise UsageError(f"Rank {control.members[min(unreadable)]} cannot read the manifest {manifest_id} in {cache}.")

    receivers = []
    while without_data:
        receivers.append(without_data[0])
        without_data = sorted(set(without_data) - set(ranks_sharing(control, cache.root, owner=without_data[0])))
    if receivers:
        _copy(config, group, own if control.is_rank0 else None, manifest_id, receivers)
    manifest = own or open_manifest(cache, manifest_id)
    if manifest is None:
        raise UsageError(f"The cache {cache} was copied to the host of rank {control.me}, but that rank cannot see it.")
    if control.is_rank0 or control.rank in receivers:
        with suppress(StorageError):  # a cluster may only be allowed to read the cache
            record_claim(config, "train", manifest.id)
    return manifest


def check_caches(config: Config, control: ControlPlane) -> None:
    """For --phase train: check that each host can read its cache, and that none has other data under this name."""
    cache = Cache.of(config)
    manifest = None
    # Files missing on other hosts are fetched later, and those missing on rank 0 are reported then.
    with suppress(FileNotFoundError, *(() if control.is_rank0 else (DamagedManifest,))):
        if control.me.local_rank == 0 and (manifest := newest_manifest(cache, config.cache.name)):
            cache.shard(manifest.shards()[0].shard).read_range(0, 8)
    # An earlier copy from rank 0 is simply brought up to date.
    is_own = manifest and (control.is_rank0 or manifest.id in claimed_under(cache, config.cache.name, "preprocess"))
    own = f"{manifest.marker.dataset} ({count(manifest.marker.samples, 'sample')})" if manifest and is_own else None
    held = {rank: identity for rank, identity in enumerate(control.all_gather(own, str | None)) if identity}
    remedy = (
        f"Preprocess the same data on each, or delete {cache} from all but the first host, which then shares its own."
    )
    require_agreement([control.members[rank] for rank in held], list(held.values()), "The cached data sets", remedy)


def _complete_copy(config: Config, manifest_id: str, dataset: str) -> Manifest | None:
    """Rank 0's manifest, or one built here from the same data, if this host has all its files."""
    cache = Cache.of(config)
    with suppress(DamagedManifest):
        manifest = open_manifest(cache, manifest_id) or newest_manifest(cache, config.cache.name)
        if manifest and manifest.marker.dataset == dataset and not _shards_to_fetch(cache, manifest.shards()):
            for table in manifest.marker.tables:
                manifest.table(table)
            return manifest
    return None


def _shards_to_fetch(cache: Cache, shards: list[ShardInfo]) -> list[str]:
    suspects = {file.path for file in cache.suspects.files()}
    return sorted({*find_missing_shards(cache, shards), *(info.shard for info in shards if info.shard in suspects)})


def _copy(config: Config, group: Group, source: Manifest | None, manifest_id: str, receivers: list[int]) -> None:
    control, cache = group.control, Cache.of(config)
    receives = control.rank in receivers
    shards, tables = control.on_rank0(
        lambda: (source.shards(), list(source.marker.tables)) if source else ([], []), tuple[list[ShardInfo], list[str]]
    )
    wanted = set(_shards_to_fetch(cache, shards) if receives else ())
    to_copy = sum(info.size for info in shards if info.shard in wanted)
    if isinstance(cache.root, LocalLocation) and to_copy > (free := cache.root.free_bytes()):
        raise UsageError(f"{cache} has {size(free)} free, and its copy needs {size(to_copy)}. Use a URL as cache.path.")
    needed = sorted(set().union(*control.all_gather(wanted, set[str])))
    hosts = name_some([f"rank {control.members[rank]}" for rank in receivers])
    log.info("Copying %s of the cache %s to the disks of %s", count(len(needed), "shard"), cache, hosts)

    def send(file: Location, is_wanted: bool) -> None:
        data = group.broadcast_bytes(file.read)
        if is_wanted:
            file.write(data)

    with activity.phase("copying the cache", len(needed)) as phase:
        for shard in needed:
            send(cache.shard(shard), shard in wanted)
            if shard in wanted:
                (cache.suspects / shard).remove()
            phase.advance()
        for name in (*(f"{table}.parquet" for table in tables), MARKER):
            send(cache.manifests / manifest_id / name, receives)
        if receives:
            point_name_at(cache, config.cache.name, manifest_id)
        control.barrier()
