"""Manifests: immutable lists of a data set's samples, and of where their entries lie."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from trainer.cache import format1
from trainer.cache.keys import InputRecipe, reads_caption, reads_each_reference, reads_pixels
from trainer.cache.layout import FORMAT, Cache, check_format, id_in
from trainer.cache.pointers import Pointer, read_pointer
from trainer.cache.shards import Entry
from trainer.cache.tables import rows_of_table, table_from_bytes, table_of_rows, table_to_bytes
from trainer.config.schema import PairConfig
from trainer.data.buckets import GEOMETRY, View
from trainer.data.near_copies import THUMBNAIL_BYTES
from trainer.digests import digest_bytes, digest_values
from trainer.errors import UsageError
from trainer.families.inputs import Sizes, sizes_of_references, sizes_of_view
from trainer.results import Skipped
from trainer.storage import DiskError, Location

MARKER = "manifest.json"

_VIEW = pa.struct([(name, pa.bool_() if name == "flipped" else pa.int32()) for name in GEOMETRY])
_NAMES = pa.dictionary(pa.int32(), pa.string())
# Every rank reads `samples` and `entries`. Text is kept apart from them, because it is most of the bytes.
_SCHEMAS = {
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


class Sample(NamedTuple):
    """A source's image in one bucket, with all its views and captions."""

    views: tuple[View, ...]
    keys: dict[str, tuple[str, ...]]
    """Each input's entries: by view, then by caption or reference, if it reads those. Empty for an absent field."""
    repeats: int
    weight: float
    captions: tuple[str, ...]
    source: str
    is_regularisation: bool = False
    digest: str = ""
    """The hash of the image's file."""
    references: tuple[tuple[int, int], ...] = ()
    """Each reference's height and width, as the denoiser gets it."""
    source_number: int = 0
    """Its place in `data.sources`."""

    @property
    def geometries(self) -> list[tuple[int, ...]]:
        return [view.geometry for view in self.views]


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
    variants: dict[str, object] = {}
    """The settings for flips, crops, clips, further resolutions and captions, where they are not the default."""
    holds_captions: bool = True
    """Whether the captions are encoded. Their text is always stored."""

    @property
    def clip_settings(self) -> dict[str, Any]:
        """`data.frames` and `data.fps`, if the samples are clips."""
        return {key: self.variants[key] for key in ("data.frames", "data.fps") if key in self.variants}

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


def commit_manifest(
    cache: Cache,
    name: str,
    recipe: Recipe,
    samples: Sequence[Sample],
    skipped: Sequence[Skipped],
    entries: dict[str, Entry],
    shards: dict[str, ShardInfo],
    prompts: Sequence[str] = (),
    thumbnails: Mapping[str, bytes] | None = None,
    examples: Sequence[PairConfig] = (),
) -> Manifest:
    """Write the tables, then the marker, then point `name` at it. What is already there is not written again."""
    dataset, samples = identify(samples, recipe)
    cached = list(filter(recipe.is_cached, recipe.inputs))
    keys = sorted({*prompts}.union(*(sample.keys[name] for sample in samples for name in cached)) - {""})
    row_of = {key: row for row, key in enumerate(keys)}
    buckets, sizes = number_buckets(sizes_of(sample.views[0], sample.references) for sample in samples)
    rows: dict[str, Sequence[Sequence[object]]] = {
        "samples": [(s.repeats, s.weight, bucket, s.geometries) for s, bucket in zip(samples, buckets, strict=True)],
        "buckets": [(json.dumps(own),) for own in sizes],
        "entries": [entries[key] for key in keys],
        "keys": [(key,) for key in keys],
        "texts": [(sample.source, sample.captions, sample.is_regularisation) for sample in samples],
        "shards": [shards[shard] for shard in sorted({entries[key].shard for key in keys})],
        "skipped": [(item.source, item.reason) for item in sorted(skipped)],
    }
    tables = {table: table_of_rows(rows[table], schema) for table, schema in _SCHEMAS.items()}
    if thumbnails:
        tables["thumbnails"] = table_of_rows([(s.digest, thumbnails[s.digest]) for s in samples], THUMBNAIL_SCHEMA)
    if len(recipe.sources) > 1:
        numbers = pa.array([sample.source_number for sample in samples], pa.int32())
        tables["samples"] = tables["samples"].append_column("source_number", numbers)
    for kind in recipe.inputs:
        column = [list(map(row_of.get, sample.keys[kind])) if kind in cached else [] for sample in samples]
        tables["samples"] = tables["samples"].append_column(f"inputs/{kind}", pa.array(column, pa.list_(pa.int32())))
    files = {table: table_to_bytes(content) for table, content in tables.items()}
    marker = Marker(
        format=FORMAT,
        dataset=dataset,
        samples=len(samples),
        prompts={key: row_of[key] for key in sorted(prompts)},
        examples=list(examples),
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


def identify(samples: Sequence[Sample], recipe: Recipe) -> tuple[str, list[Sample]]:
    """The data set's identity, and its samples sorted by content, so that their order does not depend on paths."""
    identified = ((_identity(sample, recipe), sample) for sample in samples)
    ordered = sorted(identified, key=lambda s: (s[0], s[1].captions, s[1].source, s[1].is_regularisation))
    return digest_values([identity for identity, _ in ordered]), [sample for _, sample in ordered]


def sizes_of(view: View, references: Iterable[tuple[int, int]] = ()) -> Sizes:
    return sizes_of_view(view) | sizes_of_references(references)


def number_buckets(samples: Iterable[Sizes]) -> tuple[list[int], list[Sizes]]:
    """Each sample's bucket, and each bucket's sizes. The numbering is part of the batch order."""
    sizes = [tuple(own.items()) for own in samples]
    numbers = {own: number for number, own in enumerate(sorted(set(sizes)))}
    return [numbers[own] for own in sizes], [dict(own) for own in numbers]


def _identity(sample: Sample, recipe: Recipe) -> tuple:
    """The parts of a sample that affect training. Checkpoints hold a hash of these, so the form must never change."""
    by_view, by_reference, by_caption = [], [], list[str]()
    for name, keys in sample.keys.items():
        if reads_caption(recipe.inputs[name]):  # less the dropped caption's, which follow from the others
            by_caption += [key for number, key in enumerate(keys, 1) if number % (len(sample.captions) + 1)]
        elif reads_each_reference(recipe.inputs[name]):
            by_reference += [keys[number :: len(sample.references)] for number in range(len(sample.references))]
        else:
            by_view.append(keys)
    return (
        tuple(zip(*by_view, sample.geometries, *by_reference, strict=True)),
        by_caption,
        sample.repeats,
        sample.weight,
    )


def point_name_at(cache: Cache, name: str, manifest_id: str) -> None:
    write_unless_equal(cache.names / f"{name}.json", Pointer(manifest=manifest_id).to_bytes())


def write_unless_equal(file: Location, data: bytes) -> None:
    with suppress(DiskError):  # a file that cannot be read may still be replaced
        if file.info() and file.read() == data:
            return
    file.write(data)


def _damaged(what: str) -> DamagedManifest:
    return DamagedManifest(f"{what}. Run --phase preprocess, which rebuilds it from the shards.")
