"""Reading a manifest's samples, by number, with every tensor checked."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.cache.manifest import Manifest
from trainer.cache.mirror import Mirror
from trainer.cache.shards import DamagedShard, Entry, mark_suspect
from trainer.data.buckets import View
from trainer.families.base import Tensors
from trainer.storage import StorageError

_CAPTIONS_KEPT = 32  # many data sets have a few captions for all their images


class CachedSample(NamedTuple):
    latent: Tensors
    """With its `mask`, if it has one."""
    text: Tensors
    """Empty if the cache holds no encoded captions."""
    view: View
    weight: float


class VariantDraw(NamedTuple):
    """Uniform numbers in [0, 1), which pick among a sample's variants."""

    dropout: float = 0
    view: float = 0
    caption: float = 0


class CacheReader:
    """Holds the manifest as Arrow columns, so that a million samples cost no Python objects."""

    def __init__(self, manifest: Manifest, mirror: Mirror | None = None) -> None:
        self.manifest, self._mirror = manifest, mirror
        self._samples, self._entries = manifest.table("samples"), manifest.table("entries")
        self.parallel_reads = manifest.cache.root.parallel_reads
        self._pool = ThreadPoolExecutor(self.parallel_reads)
        self._read_text = lru_cache(_CAPTIONS_KEPT)(self._read_entry)

    @property
    def repeats(self) -> NDArray[np.int32]:
        return self._samples["repeats"].to_numpy()

    @property
    def shapes(self) -> NDArray[np.int32]:
        """Each sample's bucket, as a row of height and width."""
        first_views = pc.list_element(self._samples["views"], 0)
        return np.stack([pc.struct_field(first_views, side).to_numpy() for side in ("height", "width")], axis=1)

    def latent_and_text_bytes(self) -> tuple[int, int]:
        views = pc.list_flatten(self._samples["views"]).combine_chunks()
        latents = pa.concat_arrays([views.field("entry"), views.field("mask").drop_null()])
        sizes = self._entries["sizes"]
        latent_bytes = pc.sum(pc.list_flatten(sizes.take(pc.unique(latents)))).as_py()
        return latent_bytes, pc.sum(pc.list_flatten(sizes)).as_py() - latent_bytes

    def read(self, numbers: list[int], draws: Sequence[VariantDraw] = ()) -> list[CachedSample]:
        """Without `choices`, each sample's first view and caption."""
        rows, draws = [_row(self._samples, number) for number in numbers], draws or [VariantDraw()] * len(numbers)
        views = [_pick(row["views"], draw.view) for row, draw in zip(rows, draws, strict=True)]
        captions = [_pick(row["captions"] or [None], draw.caption) for row, draw in zip(rows, draws, strict=True)]
        images = {entry for view in views for entry in (view["entry"], view["mask"])} - {None}
        reads = {entry: self._pool.submit(self._read_entry, entry) for entry in images}
        reads |= {entry: self._pool.submit(self._read_text, entry) for entry in set(captions) - {None}}
        found: dict[int | None, Tensors] = {None: {}} | {entry: read.result() for entry, read in reads.items()}
        return [
            CachedSample(
                found[view["entry"]] | found[view["mask"]],
                found[caption],
                View(*(view[field] for field in View._fields)),
                row["weight"],
            )
            for row, view, caption in zip(rows, views, captions, strict=True)
        ]

    def captions(self, numbers: list[int], draws: Sequence[VariantDraw]) -> list[str]:
        return [_pick(self._captions[n].as_py(), draw.caption) for n, draw in zip(numbers, draws, strict=True)]

    @cached_property
    def _captions(self) -> pa.ChunkedArray:
        return self.manifest.table("texts")["captions"]

    def unconditional(self) -> Tensors:
        return self._read_text(self.manifest.marker.unconditional)

    def prompt(self, text: str) -> Tensors | None:
        """None unless preprocessing knew of it."""
        marker = self.manifest.marker
        entry = marker.prompts.get(marker.recipe.encoders.text_key(text))
        return None if entry is None else self._read_text(entry)

    def _read_entry(self, number: int) -> Tensors:
        entry = Entry(**_row(self._entries, number))
        if self._mirror is None:
            return entry.tensors(self._fetch(entry))
        if (pieces := self._mirror.get(entry)) is None:
            self._mirror.put(entry, pieces := self._fetch(entry))
        return entry.tensors(pieces)

    def _fetch(self, entry: Entry) -> list[bytes]:
        shard = self.manifest.cache.shard(entry.shard)
        try:
            if max(map(sum, zip(entry.offsets, entry.sizes, strict=True))) - min(entry.offsets) == sum(entry.sizes):
                start = min(entry.offsets)  # neighbours, as tensors of one dtype are: one request fetches them
                pieces = entry.pieces_in(shard.read_range(start, sum(entry.sizes)), start)
            else:
                pieces = list(map(shard.read_range, entry.offsets, entry.sizes))
        except FileNotFoundError:
            raise DamagedShard(f"{shard} is missing. Run --phase preprocess to encode what it held.") from None
        if not entry.is_intact(pieces):
            with suppress(StorageError):  # a cluster may mount the cache read-only
                mark_suspect(self.manifest.cache, entry.shard)
            raise DamagedShard(f"{shard} is damaged: an entry fails its checksum. Run --phase preprocess to repair it.")
        return pieces


def _pick(variants: list, chance: float) -> Any:
    return variants[int(chance * len(variants))]


def _row(table: pa.Table, number: int) -> dict:
    return table.slice(number, 1).to_pylist()[0]
