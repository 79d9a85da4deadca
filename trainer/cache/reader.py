"""Reading a manifest's samples, by number, with every tensor checked."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import TypeAdapter

from trainer.cache.keys import reads_caption, reads_each_reference, reads_pixels
from trainer.cache.manifest import Manifest
from trainer.cache.mirror import Mirror
from trainer.cache.shards import DamagedShard, Entry, mark_suspect
from trainer.data.buckets import GEOMETRY, View
from trainer.families.inputs import Sizes, Tensors, numbered
from trainer.storage import DiskError

_CAPTIONS_KEPT = 32  # many data sets have a few captions for all their images


class CachedSample(NamedTuple):
    inputs: dict[str, Tensors]
    """The inputs by name. An input is left out if the sample lacks its fields, or if it is encoded in each step."""
    view: View
    weight: float


class VariantDraw(NamedTuple):
    """Uniform numbers in [0, 1) that pick among a sample's variants."""

    dropout: float = 0
    view: float = 0
    caption: float = 0


class CacheReader:
    """Holds the manifest as Arrow columns, so that a million samples cost no Python objects."""

    def __init__(self, manifest: Manifest, mirror: Mirror | None = None) -> None:
        self.manifest, self._mirror, self._inputs = manifest, mirror, manifest.marker.recipe.inputs
        self._samples, self._entries = manifest.table("samples"), manifest.table("entries")
        self.parallel_reads = manifest.cache.root.parallel_reads
        self._pool = ThreadPoolExecutor(self.parallel_reads)
        self._read_text = lru_cache(_CAPTIONS_KEPT)(self._read_entry)
        self.repeats: NDArray[np.int32] = self._samples["repeats"].to_numpy()
        self.buckets: NDArray[np.int32] = self._samples["bucket"].to_numpy()
        """Each sample's bucket, as an index of `bucket_sizes`."""

    @cached_property
    def source_numbers(self) -> NDArray[np.int32] | None:
        """Each sample's place in `data.sources`. None if there is one source, or the manifest does not say."""
        return self._samples["source_number"].to_numpy() if "source_number" in self._samples.column_names else None

    @property
    def shares(self) -> list[Any]:
        """Each source's share, as `mix` takes it."""
        return self.manifest.marker.recipe.source_shares

    @cached_property
    def bucket_sizes(self) -> list[Sizes]:
        return list(map(TypeAdapter(Sizes).validate_json, self.manifest.table("buckets")["sizes"].to_pylist()))

    def origins(self, *, with_thumbnails: bool) -> pa.Table:
        """The samples as `hold_out` takes them."""
        texts, content = self.manifest.table("texts"), pc.list_element(self._samples["inputs/latent"], 0)
        is_exempt = pc.or_(texts["regularisation"], pc.equal(self._samples["repeats"], 0))
        columns = {"source": texts["source"], "regularisation": is_exempt, "content": content}
        if with_thumbnails:
            thumbnails = self.manifest.table("thumbnails")
            columns |= {name: thumbnails[name] for name in thumbnails.column_names}
        return pa.table(columns)

    def latent_and_text_bytes(self) -> tuple[int, int]:
        """The bytes of the inputs that read no caption, and of those that do."""
        sizes = self._entries["sizes"]
        columns = [f"inputs/{name}" for name, kind in self._inputs.items() if not reads_caption(kind)]
        entries = pa.concat_arrays([pc.list_flatten(self._samples[name]).combine_chunks() for name in columns])
        latent_bytes = pc.sum(pc.list_flatten(sizes.take(pc.unique(entries.drop_null())))).as_py()
        return latent_bytes, pc.sum(pc.list_flatten(sizes)).as_py() - latent_bytes

    def read(self, numbers: list[int], draws: Sequence[VariantDraw] = (), dropout: float = 0) -> list[CachedSample]:
        """Read samples, with caption dropout at the rate `dropout`. Without `draws`, their first views and captions."""
        rows, draws = [_row(self._samples, number) for number in numbers], draws or [VariantDraw()] * len(numbers)
        chosen = [dict(self._entries_of(row, draw, dropout)) for row, draw in zip(rows, draws, strict=True)]
        reads = {
            entry: self._pool.submit(self._read_entry if reads_pixels(self._inputs[name]) else self._read_text, entry)
            for name, entry in {(name, entry) for inputs in chosen for name, own in inputs.items() for entry in own}
        }

        def tensors_of(name: str, entries: list[int]) -> Tensors:
            found = [reads[entry].result() for entry in entries]
            return numbered(found) if reads_each_reference(self._inputs[name]) else found[0]

        return [
            CachedSample(
                {name: tensors_of(name, own) for name, own in entries.items()},
                View(*map(_pick(row["views"], draw.view).get, GEOMETRY)),
                row["weight"],
            )
            for row, draw, entries in zip(rows, draws, chosen, strict=True)
        ]

    def captions(self, numbers: list[int], draws: Sequence[VariantDraw]) -> list[str]:
        return [_pick(self._captions[n].as_py(), draw.caption) for n, draw in zip(numbers, draws, strict=True)]

    def prompt(self, *content: object) -> Tensors:
        """A sample prompt by its key's content, or for None the unconditional embedding. Empty if it is not cached."""
        entry = self.manifest.marker.prompts.get(self._inputs["text"].key(*content))
        return {} if entry is None else self._read_text(entry)

    @cached_property
    def _captions(self) -> pa.ChunkedArray:
        return self.manifest.table("texts")["captions"]

    def _entries_of(self, row: dict, draw: VariantDraw, dropout: float) -> Iterator[tuple[str, list[int]]]:
        for name, kind in self._inputs.items():
            entries, views = row[f"inputs/{name}"] or [None], len(row["views"]) if reads_pixels(kind) else 1
            for_each_view = len(entries) // views
            own = entries[int(draw.view * views) * for_each_view :][:for_each_view]
            if reads_caption(kind):
                *captioned, dropped = own
                own = [_pick(captioned, draw.caption) if captioned and draw.dropout >= dropout else dropped]
            if own and None not in own:
                yield name, own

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
                start = min(entry.offsets)  # adjacent, as tensors of one dtype are: one request fetches them
                pieces = entry.pieces_in(shard.read_range(start, sum(entry.sizes)), start)
            else:
                pieces = list(map(shard.read_range, entry.offsets, entry.sizes))
        except FileNotFoundError:
            raise DamagedShard(f"{shard} is missing. Run --phase preprocess to encode what it held.") from None
        except DiskError as error:
            mark_suspect(self.manifest.cache, entry.shard)
            raise DamagedShard(f"{error} Or run --phase preprocess to encode what it held.") from None
        if not entry.is_intact(pieces):
            mark_suspect(self.manifest.cache, entry.shard)
            raise DamagedShard(f"{shard} is damaged: an entry fails its checksum. Run --phase preprocess to repair it.")
        return pieces


def _pick(variants: list, chance: float) -> Any:
    return variants[int(chance * len(variants))]


def _row(table: pa.Table, number: int) -> dict:
    return table.slice(number, 1).to_pylist()[0]
