"""Running the VAE and the text encoders over one rank's share, into shards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image

from trainer import activity
from trainer.cache.build.pixels import ImageJob, render_all
from trainer.cache.keys import Precisions
from trainer.cache.layout import Cache
from trainer.cache.shards import ShardWriter
from trainer.cluster.memory import is_out_of_memory, release_memory
from trainer.config import Config
from trainer.errors import RunError
from trainer.families.base import DTYPES, Family, Tensors, Text
from trainer.families.loading.fingerprints import digest_file_samples, fingerprint

log = logging.getLogger(__name__)

Input = TypeVar("Input")

_CAPTIONS_FOR_AN_IMAGE = 8  # in a batch


class CaptionJob(NamedTuple):
    key: str
    caption: str | None
    """None for the unconditional embedding."""


@dataclass
class Outcome:
    shards: list[str] = field(default_factory=list)
    encoded: int = 0
    truncated: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    """Why, by key, for images that will never decode."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why, by key, for what is worth trying again next time."""


class Encoder:
    def __init__(self, config: Config, family: Family, device: torch.device, threads: int) -> None:
        self._config, self._family, self._device, self._threads = config, family, device, threads
        # With all but tiny images, a CPU spends a fifth of its time getting fresh pages for a batch.
        is_large_for_cpu = device.type == "cpu" and (config.data.resolution or family.native_resolution) >= 256
        self._batch_size = config.cache.batch_size or (1 if is_large_for_cpu else 4)

    @property
    def _precisions(self) -> Precisions:
        return Precisions.of(self._config, self._family)

    def fingerprints(self, components: list[str]) -> str:
        return fingerprint(self._family.files, components, digest_file_samples)

    def encode_images(self, jobs: list[ImageJob]) -> Outcome:
        dtype = DTYPES[self._precisions.vae]

        @cache
        def vae() -> Any:
            model = self._family.load("vae", dtype)
            if side := self._config.cache.vae_tile:
                self._family.tile(model, side)
            return model.to(self._device, memory_format=self._family.vae_memory_format)

        def encode(images: list[Image.Image]) -> Tensors:
            pixels = torch.from_numpy(np.array(images)).to(self._device).permute(0, 3, 1, 2)  # already channels-last
            return self._family.encode_images(vae(), (pixels / 127.5 - 1).to(dtype))

        with self._storing(self._precisions.stored_latents) as store:
            batches = _Batches(encode, store, self._batch_size)
            ahead = self._threads + 2 * self._batch_size
            for job, image in render_all(jobs, self._config, threads=self._threads, ahead=ahead):
                if isinstance(image, Image.Image) and job.use != "pixels":
                    cells = torch.from_numpy(np.array(image.reduce(self._family.downscale))) / 255
                    store.add([job.key], {"mask": cells[None, None]})
                elif isinstance(image, Image.Image):
                    batches.add(job.key, image, group=image.size)
                else:
                    reasons = store.outcome.damaged if isinstance(image, ValueError) else store.outcome.failed
                    reasons[job.key] = str(image)
                    activity.current().advance()
            batches.flush()
        vae.cache_clear()
        release_memory()
        return store.outcome

    def encode_captions(self, jobs: list[CaptionJob]) -> Outcome:
        pipeline = self._family.load_text_pipeline(DTYPES[self._precisions.text_encoder], self._device)
        captions = [job.caption for job in jobs if job.caption is not None]
        with self._storing(self._precisions.stored_text) as store:
            store.outcome.truncated = sum(
                self._family.count_tokens(pipeline, text) > self._family.max_tokens for text in captions
            )
            batch_size = _CAPTIONS_FOR_AN_IMAGE * self._batch_size
            batches = _Batches(partial(self._family.encode_text, pipeline), store, batch_size)
            for job in jobs:
                if job.caption is None:
                    store.add([job.key], self._family.encode_unconditional(pipeline))
                else:
                    batches.add(job.key, job.caption)
            batches.flush()
        del pipeline, batches
        release_memory()
        return store.outcome

    @contextmanager
    def _storing(self, precision: str) -> Iterator["_Store"]:
        writer = ShardWriter(Cache.of(self._config), int(self._config.cache.shard_mb * 1e6))
        store = _Store(writer, DTYPES[precision])
        try:
            with torch.inference_mode():
                yield store
        finally:  # also when interrupted: what has been encoded is kept
            store.outcome.shards = writer.close()


@dataclass
class _Store:
    writer: ShardWriter
    dtype: torch.dtype
    outcome: Outcome = field(default_factory=Outcome)

    def add(self, keys: list[str], batch: Text) -> None:
        for row, key in enumerate(keys):
            tensors = {name: rows[row].to(self.dtype).cpu() for name, rows in batch.items()}
            # Checked after the cast, which can overflow too.
            if all(tensor.isfinite().all() for tensor in tensors.values()):
                self.writer.add(key, tensors)
                self.outcome.encoded += "mask" not in tensors
            else:
                self.outcome.failed[key] = (
                    "its encoding is not finite; check the model's weights and the cache's dtypes"
                )
        activity.current().advance(len(keys))


class _Batches(Generic[Input]):
    """Gathers inputs of one shape into batches, which shrink if the device runs out of memory."""

    def __init__(self, encode: Callable[[list[Input]], Text], store: _Store, size: int) -> None:
        self._encode, self._store, self._size = encode, store, size
        self._groups: dict[object, list[tuple[str, Input]]] = {}

    def add(self, key: str, item: Input, group: object = None) -> None:
        waiting = self._groups.setdefault(group, [])
        waiting.append((key, item))
        if len(waiting) >= self._size:
            self._run(self._groups.pop(group))

    def flush(self) -> None:
        while self._groups:
            self._run(self._groups.popitem()[1])

    def _run(self, waiting: list[tuple[str, Input]]) -> None:
        while waiting:
            batch = waiting[: self._size]
            try:
                self._store.add([key for key, _ in batch], self._encode([item for _, item in batch]))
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
            self._size = len(batch) // 2
            log.warning("Out of memory while %s. Going on with batches of %d.", activity.current().name, self._size)
            release_memory()
