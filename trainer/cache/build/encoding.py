"""Running an input's encoder over one rank's share of the entries, into shards."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainer.base import activity
from trainer.base.devices import is_accelerator, release_memory
from trainer.base.errors import RunError
from trainer.cache.keys import reads_pixels
from trainer.cache.layout import Cache
from trainer.cache.plan.pixels import Crop, render_all
from trainer.cache.plan.samples import FieldValues
from trainer.cache.plan.thumbnails import Taken, take_thumbnail
from trainer.cache.shards import ShardWriter
from trainer.cluster.memory import is_out_of_memory
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import DTYPES, Input, Rows
from trainer.families.loading.fingerprints import sampled_fingerprint

log = logging.getLogger(__name__)

_CAPTIONS_FOR_AN_IMAGE = 8  # in a batch
_MAX_OPEN_BATCHES = 64  # references can have hundreds of sizes, and each batch holds decoded images


class Job(NamedTuple):
    key: str
    input: str
    entry: FieldValues
    takes_thumbnail: bool = False


@dataclass
class Outcome:
    shards: list[str] = field(default_factory=list)
    truncated: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    """The reason, by key, for each entry whose image will never decode."""
    failed: dict[str, str] = field(default_factory=dict)
    """The reason, by key, for each entry that is worth trying again next time."""
    thumbnails: Taken = field(default_factory=dict)


@dataclass
class _Loaded:
    encoder: Any
    batch_size: int


class Encoder:
    def __init__(self, config: Config, family: Family, device: torch.device, threads: int) -> None:
        self._config, self._family, self._device, self._threads = config, family, device, threads
        # With all but tiny images, a CPU spends a fifth of its time getting fresh pages for a batch.
        is_large = (config.data.resolution or family.latent.native_resolution) >= 256
        is_alone = config.data.frames or (is_large and not is_accelerator(device))  # one clip keeps a GPU busy
        self._batch_size = config.cache.batch_size or (1 if is_alone else 4)
        self._loaded: _Loaded | None = None

    def fingerprint(self, components: list[str]) -> str:
        return sampled_fingerprint(self._family.files, components)

    def encode(self, jobs: list[Job]) -> Outcome:
        """Encode entries of one input. Its encoder stays loaded for the next round, until `unload`."""
        (kind,) = (kind for kind in self._family.inputs if kind.name == jobs[0].input)
        cache, outcome = self._config.cache, Outcome()
        precisions, writer = kind.precisions(cache), ShardWriter(Cache.of(self._config), int(cache.shard_mb * 1e6))
        self._loaded = loaded = self._loaded or _Loaded(
            kind.load(DTYPES[precisions.encoder], self._device, cache.vae_tile),
            batch_size=self._batch_size * (1 if reads_pixels(kind) else _CAPTIONS_FOR_AN_IMAGE),
        )
        outcome.truncated = sum(kind.is_truncated(loaded.encoder, text) for job in jobs if (text := job.entry.caption))
        batches = _Batches(kind, loaded, writer, DTYPES[precisions.stored], outcome.failed)
        try:
            with torch.inference_mode():
                for job, values in self._decoded(jobs, outcome):
                    batches.add(job, values)
                    if job.takes_thumbnail:
                        outcome.thumbnails |= take_thumbnail(job.entry.crops[0], values[0])
                batches.flush()
        finally:  # also when interrupted: what has been encoded is kept
            outcome.shards = writer.close()
        return outcome

    def unload(self, _inputs: list[str]) -> None:
        self._loaded = None
        release_memory()

    def read_thumbnails(self, crops: list[Crop]) -> Taken:
        """Decode images only for their thumbnails. Those that cannot be decoded are left out."""
        taken: Taken = {}
        for crop, picture in render_all(crops, self._config, threads=self._threads, ahead=2 * self._threads):
            taken |= {} if isinstance(picture, Exception) else take_thumbnail(crop, picture)
            activity.current().advance()
        return taken

    def _decoded(self, jobs: list[Job], outcome: Outcome) -> Iterator[tuple[Job, list[Any]]]:
        """Each job with its values, in which images have replaced the crops. Failures go into `outcome`."""
        needing: dict[Crop, list[Job]] = {}
        for job in jobs:
            for crop in job.entry.crops:
                needing.setdefault(crop, []).append(job)
        yield from ((job, list(job.entry.values)) for job in jobs if not job.entry.crops)
        pending: dict[str, list[Any]] = {}
        ahead = self._threads + 2 * self._batch_size
        for crop, image in render_all(list(needing), self._config, threads=self._threads, ahead=ahead):
            for job in needing[crop]:
                values = [image if value == crop else value for value in pending.pop(job.key, job.entry.values)]
                if any(isinstance(value, Crop) for value in values):
                    pending[job.key] = values
                elif error := next((value for value in values if isinstance(value, Exception)), None):
                    (outcome.damaged if isinstance(error, ValueError) else outcome.failed)[job.key] = str(error)
                    activity.current().advance()
                else:
                    yield job, values


@dataclass
class _Batches:
    """Gathers entries of one bucket into batches, which shrink if the device runs out of memory."""

    _kind: Input
    _loaded: _Loaded
    _writer: ShardWriter
    _stored: torch.dtype
    _failed: dict[str, str]
    _groups: dict[object, list[tuple[str, list[Any]]]] = field(default_factory=dict)

    def add(self, job: Job, values: list[Any]) -> None:
        is_dropped = None in job.entry.values
        waiting = self._groups.setdefault(bucket := (is_dropped, *job.entry.sizes.values()), [])
        waiting.append((job.key, values))
        if is_dropped or len(waiting) >= self._loaded.batch_size:
            self._run(self._groups.pop(bucket))
        elif len(self._groups) > _MAX_OPEN_BATCHES:
            self._run(self._groups.pop(next(iter(self._groups))))

    def flush(self) -> None:
        while self._groups:
            self._run(self._groups.popitem()[1])

    def _store(self, keys: list[str], batch: Rows) -> None:
        for row, key in enumerate(keys):
            tensors = {name: rows[row].to(self._stored).cpu() for name, rows in batch.items()}
            # Checked after the cast, which can overflow too.
            if all(tensor.isfinite().all() for tensor in tensors.values()):
                self._writer.add(key, tensors)
            else:
                self._failed[key] = "its encoding is not finite; check the model's weights and the cache's dtypes"
        activity.current().advance(len(keys))

    def _run(self, waiting: list[tuple[str, list[Any]]]) -> None:
        while waiting:
            batch = waiting[: self._loaded.batch_size]
            try:
                columns = map(list, zip(*(values for _, values in batch), strict=True))
                self._store([key for key, _ in batch], self._kind.encode(self._loaded.encoder, *columns))
                waiting = waiting[len(batch) :]
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            if len(batch) == 1:
                raise RunError(
                    f"Out of memory while {activity.current().name}, even one at a time. Lower data.resolution, or set "
                    "cache.vae_dtype and cache.text_encoder_dtype to bf16. What has been encoded is kept."
                )
            self._loaded.batch_size = size = len(batch) // 2
            log.warning("Out of memory while %s. Going on with batches of %d.", activity.current().name, size)
            release_memory()
