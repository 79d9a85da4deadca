"""Manifests: immutable lists of a data set's samples, and of where their entries lie."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from trainer.base.digests import digest_bytes
from trainer.base.errors import UsageError
from trainer.base.results import Skipped
from trainer.cache import format1
from trainer.cache.keys import InputRecipe, reads_pixels
from trainer.cache.layout import Cache, check_format, id_in
from trainer.cache.pointers import Pointer, read_pointer
from trainer.cache.shards import Entry
from trainer.cache.tables import rows_of_table, table_from_bytes
from trainer.config.schema import PairConfig
from trainer.data.buckets import GEOMETRY, View
from trainer.data.mixing import SourceShare
from trainer.data.near_copies import THUMBNAIL_BYTES
from trainer.families.inputs import Sizes, sizes_of_references, sizes_of_view
from trainer.storage import DiskError, Location

MARKER = "manifest.json"

_VIEW = pa.struct([(name, pa.bool_() if name == "flipped" else pa.int32()) for name in GEOMETRY])
_NAMES = pa.dictionary(pa.int32(), pa.string())
# Every rank reads `samples` and `entries`. Text is kept apart from them, because it is most of the bytes.
SCHEMAS = {
    "samples": pa.schema(
        {"repeats": pa.int32(), "weight": pa.float64(), "bucket": pa.int32(), "views": pa.list_(_VIEW)}
    ),
    "buckets": pa.schema({"sizes": pa.string()}),
    "entries": pa.schema(
        {
            "shard": _NAMES,
            "layout": _NAMES,
            "offsets": pa.list_(pa.int64()),
            "sizes": pa.list_(pa.int64()),
            "checksums": pa.list_(pa.uint32()),
        }
    ),
    "keys": pa.schema({"key": pa.string()}),
    "texts": pa.schema(
        {"source": pa.large_string(), "captions": pa.list_(pa.large_string()), "regularisation": pa.bool_()}
    ),
    "shards": pa.schema({"shard": pa.string(), "size": pa.int64(), "stamp": pa.string()}),
    "skipped": pa.schema({"source": pa.string(), "reason": pa.string()}),
}
THUMBNAIL_SCHEMA = pa.schema({"digest": pa.string(), "thumbnail": pa.binary(THUMBNAIL_BYTES)})


class DamagedManifest(UsageError):
    pass


class ShardInfo(NamedTuple):
    shard: str
    size: int
    stamp: str


class Recipe(BaseModel):
    """What a data set was made from, and how."""

    family: str
    inputs: dict[str, InputRecipe]
    resolution: int
    bucket_step: int
    max_aspect_ratio: float
    background: str
    sources: list[dict[str, object]]
    shares: list[SourceShare] | None = None
    """Each source's share, with the default for class images filled in. If None, only those in `sources` count."""
    variants: dict[str, object] = {}
    """The settings for flips, crops, clips, further resolutions and captions, where they are not the default."""
    holds_captions: bool = True
    """Whether the captions are encoded. Their text is always stored."""

    @property
    def clip_settings(self) -> dict[str, Any]:
        """`data.frames` and `data.fps`, if the samples are clips."""
        return {key: self.variants[key] for key in ("data.frames", "data.fps") if key in self.variants}

    @property
    def source_shares(self) -> list[Any]:
        return self.shares or [source.get("share") for source in self.sources]

    def is_cached(self, name: str) -> bool:
        return self.holds_captions or reads_pixels(self.inputs[name])


class Marker(BaseModel):
    format: int
    dataset: str
    """The data set's identity: equal for equal content and settings, wherever and however it was encoded."""
    samples: int
    prompts: dict[str, int]
    """The entries of the sample prompts and of the unconditional embedding, by their keys."""
    examples: list[PairConfig] = []
    """The prompts that `sample.from_data` has chosen."""
    recipe: Recipe
    tables: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    cache: Cache
    id: str
    marker: Marker

    def table(self, name: str) -> pa.Table:
        if self.marker.format == 1:
            unconditional = self.marker.prompts[self.marker.recipe.inputs["text"].key(None)]
            return format1.upgrade_table(name, self._read_table, unconditional)
        return self._read_table(name)

    def verify_tables(self) -> None:
        """Raise DamagedManifest unless every table passes its checksum. None is decoded."""
        for name in self.marker.tables:
            self._read_verified(name)

    def _read_table(self, name: str) -> pa.Table:
        return table_from_bytes(self._read_verified(name))

    def _read_verified(self, name: str) -> bytes:
        file = self.cache.manifests / self.id / f"{name}.parquet"
        try:
            data = file.read()
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != self.marker.tables[name]:
            raise _damaged(f"{file} is damaged or missing")
        return data

    @property
    def has_thumbnails(self) -> bool:
        return "thumbnails" in self.marker.tables

    def entries(self) -> dict[str, Entry]:
        table, keys = self.table("entries"), self.table("keys")["key"].to_pylist()
        return dict(zip(keys, map(Entry._make, rows_of_table(table)), strict=True))

    def shards(self) -> list[ShardInfo]:
        return list(map(ShardInfo._make, rows_of_table(self.table("shards"))))

    def skipped(self) -> list[Skipped]:
        return [Skipped(*row) for row in rows_of_table(self.table("skipped"))]


def list_shards(cache: Cache) -> dict[str, ShardInfo]:
    return {id_in(file.path): ShardInfo(id_in(file.path), file.size, file.stamp) for file in cache.shard_files()}


def open_manifest(cache: Cache, manifest_id: str) -> Manifest | None:
    file = cache.manifests / manifest_id / MARKER
    try:
        data = file.read()
    except FileNotFoundError:
        return None
    if digest_bytes(data) != manifest_id:
        raise _damaged(f"{file} is damaged")
    content = json.loads(data)
    check_format(content["format"], file)
    marker = Marker.model_validate(format1.upgrade_marker(content) if content["format"] == 1 else content)
    return Manifest(cache, manifest_id, marker)


def newest_manifest(cache: Cache, name: str) -> Manifest | None:
    file = cache.names / f"{name}.json"
    try:
        manifest_id = read_pointer(file, Pointer).manifest
    except FileNotFoundError:
        return None
    except ValueError:
        raise _damaged(f"{file} is damaged") from None
    if manifest := open_manifest(cache, manifest_id):
        return manifest
    raise _damaged(f"{file} names the manifest {manifest_id}, which is missing")


def sizes_of(view: View, references: Iterable[tuple[int, int]] = ()) -> Sizes:
    return sizes_of_view(view) | sizes_of_references(references)


def number_buckets(samples: Iterable[Sizes]) -> tuple[list[int], list[Sizes]]:
    """Each sample's bucket, and each bucket's sizes. The numbering is part of the batch order."""
    sizes = [tuple(own.items()) for own in samples]
    numbers = {own: number for number, own in enumerate(sorted(set(sizes)))}
    return [numbers[own] for own in sizes], [dict(own) for own in numbers]


def point_name_at(cache: Cache, name: str, manifest_id: str) -> None:
    write_unless_equal(cache.names / f"{name}.json", Pointer(manifest=manifest_id).to_bytes())


def write_unless_equal(file: Location, data: bytes) -> None:
    with suppress(DiskError):  # a file that cannot be read may still be replaced
        if file.info() and file.read() == data:
            return
    file.write(data)


def _damaged(what: str) -> DamagedManifest:
    return DamagedManifest(f"{what}. Run --phase preprocess, which rebuilds it from the shards.")
