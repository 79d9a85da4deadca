"""Manifests: immutable lists of a data set's samples, and of where their entries lie."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from trainer.cache.keys import Encoders
from trainer.cache.layout import FORMAT, Cache, check_format, id_in
from trainer.cache.shards import Entry
from trainer.cache.tables import rows_of_table, table_from_bytes, table_of_rows, table_to_bytes
from trainer.data.buckets import View
from trainer.digests import digest_bytes, digest_values
from trainer.errors import UsageError
from trainer.results import Skipped
from trainer.storage import Location

MARKER = "manifest.json"

_VIEW = pa.struct(
    [("entry", pa.int32()), ("mask", pa.int32())]
    + [(name, pa.bool_() if name == "flipped" else pa.int32()) for name in View._fields]
)
_NAMES = pa.dictionary(pa.int32(), pa.string())
# Every rank reads `samples` and `entries`. Text is kept apart from them, because it is most of the bytes.
_SCHEMAS = {
    "samples": pa.schema(
        {"repeats": pa.int32(), "weight": pa.float64(), "views": pa.list_(_VIEW), "captions": pa.list_(pa.int32())}
    ),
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


class DamagedManifest(UsageError):
    pass


class Variant(NamedTuple):
    latent_key: str
    mask_key: str
    """Empty where the whole image counts."""
    view: View


class Sample(NamedTuple):
    """An image in one bucket. Samples sort by content, so their order does not depend on paths."""

    variants: tuple[Variant, ...]
    text_keys: tuple[str, ...]
    repeats: int
    weight: float
    captions: tuple[str, ...]
    source: str
    is_regularisation: bool = False

    @property
    def image_keys(self) -> list[str]:
        return [key for variant in self.variants for key in variant[:2] if key]


class ShardInfo(NamedTuple):
    shard: str
    size: int
    stamp: str


class Recipe(BaseModel):
    """What a data set was made with and from."""

    encoders: Encoders
    resolution: int
    bucket_step: int
    max_aspect_ratio: float
    background: str
    sources: list[dict[str, object]]
    variants: dict[str, object] = {}
    """The settings for flips, crops, further resolutions and caption variants, where they are not the default."""
    holds_captions: bool = True
    """Encoded ones. Their text is always there."""


class Marker(BaseModel):
    format: int
    dataset: str
    """The data set's identity: equal for equal content and settings, wherever and however it was encoded."""
    samples: int
    unconditional: int
    prompts: dict[str, int] = {}
    """The entries of what the run is to draw, by their keys."""
    recipe: Recipe
    tables: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    cache: Cache
    id: str
    marker: Marker

    def table(self, name: str) -> pa.Table:
        file = self.cache.manifests / self.id / f"{name}.parquet"
        try:
            data = file.read()
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != self.marker.tables[name]:
            raise _damaged(f"{file} is damaged or missing")
        return table_from_bytes(data)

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
    check_format(json.loads(data)["format"], file)
    return Manifest(cache, manifest_id, Marker.model_validate_json(data))


def newest_manifest(cache: Cache, name: str) -> Manifest | None:
    pointer = cache.names / f"{name}.json"
    try:
        content = json.loads(pointer.read())
        check_format(content["format"], pointer)
        return open_manifest(cache, content["manifest"])
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError):
        raise _damaged(f"{pointer} is damaged") from None


def commit_manifest(
    cache: Cache,
    name: str,
    recipe: Recipe,
    samples: Sequence[Sample],
    skipped: Sequence[Skipped],
    entries: dict[str, Entry],
    shards: dict[str, ShardInfo],
    prompts: Sequence[str] = (),
) -> Manifest:
    """Write the tables, then the marker, then point `name` at it. What is already there is not written again."""
    samples = sorted(samples)
    unconditional = recipe.encoders.text_key(None)
    texts = [sample.text_keys if recipe.holds_captions else () for sample in samples]
    keys = sorted({unconditional, *prompts}.union(*(sample.image_keys for sample in samples), *texts))
    row_of = {key: row for row, key in enumerate(keys)}
    rows: dict[str, Sequence[Sequence[object]]] = {
        "samples": [
            (
                sample.repeats,
                sample.weight,
                [(row_of[latent], row_of.get(mask), *view) for latent, mask, view in sample.variants],
                [row_of[key] for key in text],
            )
            for sample, text in zip(samples, texts, strict=True)
        ],
        "entries": [entries[key] for key in keys],
        "keys": [(key,) for key in keys],
        "texts": [(sample.source, sample.captions, sample.is_regularisation) for sample in samples],
        "shards": [shards[shard] for shard in sorted({entries[key].shard for key in keys})],
        "skipped": [(item.source, item.reason) for item in sorted(skipped)],
    }
    files = {table: table_to_bytes(table_of_rows(rows[table], schema)) for table, schema in _SCHEMAS.items()}
    marker = Marker(
        format=FORMAT,
        dataset=digest_values([sample[:4] for sample in samples]),
        samples=len(samples),
        unconditional=row_of[unconditional],
        prompts={key: row_of[key] for key in sorted(prompts)},
        recipe=recipe,
        tables={table: digest_bytes(data) for table, data in files.items()},
    )
    marker_bytes = marker.model_dump_json(indent=2).encode()
    manifest_id = digest_bytes(marker_bytes)
    for table, data in files.items():
        write_unless_equal(cache.manifests / manifest_id / f"{table}.parquet", data)
    write_unless_equal(cache.manifests / manifest_id / MARKER, marker_bytes)
    point_name_at(cache, name, manifest_id)
    return Manifest(cache, manifest_id, marker)


def point_name_at(cache: Cache, name: str, manifest_id: str) -> None:
    write_unless_equal(cache.names / f"{name}.json", json.dumps({"format": FORMAT, "manifest": manifest_id}).encode())


def write_unless_equal(file: Location, data: bytes) -> None:
    if not (file.info() and file.read() == data):
        file.write(data)


def _damaged(what: str) -> DamagedManifest:
    return DamagedManifest(f"{what}. Run --phase preprocess, which rebuilds it from the shards.")
