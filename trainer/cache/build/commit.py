"""Writing a data set's manifest."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import TypeAdapter

from trainer.base.digests import digest_bytes
from trainer.base.results import Skipped
from trainer.cache.build.inventory import Inventory
from trainer.cache.layout import FORMAT, Cache
from trainer.cache.manifest import (
    MARKER,
    SCHEMAS,
    THUMBNAIL_SCHEMA,
    Manifest,
    Marker,
    Recipe,
    number_buckets,
    point_name_at,
    write_unless_equal,
)
from trainer.cache.plan.key_set import KeySet, as_keys
from trainer.cache.plan.sample_table import identify, in_order, keys_of_input, needed_keys
from trainer.cache.tables import ROW_GROUP_ROWS, table_of_rows, tables_to_bytes
from trainer.config.schema import PairConfig
from trainer.families.inputs import Sizes


@dataclass(frozen=True)
class DataSet:
    """What goes into a manifest."""

    recipe: Recipe
    samples: pa.Table
    """From `tabulate`, with a column `thumbnail` if every image has one."""
    inventory: Inventory
    skipped: Sequence[Skipped] = ()
    prompts: Sequence[str] = ()
    """The keys of the entries that belong to no sample."""
    examples: Sequence[PairConfig] = ()

    @property
    def identity(self) -> str:
        return self._identified[0]

    def commit(self, cache: Cache, name: str) -> Manifest:
        """Write the tables, then the marker, then point `name` at it. What is already there is not written again."""
        prompts = sorted(self.prompts)
        keys = needed_keys(self.samples, self.recipe, prompts)
        files = {table: tables_to_bytes(blocks) for table, blocks in self._tables(keys).items()}
        marker = Marker(
            format=FORMAT,
            dataset=self.identity,
            samples=len(self.samples),
            prompts=dict(zip(prompts, keys.numbers_of(as_keys(prompts)).tolist(), strict=True)),
            examples=list(self.examples),
            recipe=self.recipe,
            tables={table: digest_bytes(data) for table, data in files.items()},
        )
        marker_bytes = marker.model_dump_json(indent=2).encode()
        manifest_id = digest_bytes(marker_bytes)
        for table, data in files.items():
            write_unless_equal(cache.manifests / manifest_id / f"{table}.parquet", data)
        write_unless_equal(cache.manifests / manifest_id / MARKER, marker_bytes)
        point_name_at(cache, name, manifest_id)
        return Manifest(cache, manifest_id, marker)

    @cached_property
    def _identified(self) -> tuple[str, NDArray[np.intp]]:
        return identify(self.samples, self.recipe)

    def _tables(self, keys: KeySet) -> dict[str, Iterable[pa.Table]]:
        distinct = pc.unique(self.samples["sizes"]).cast(pa.string())
        numbers, sizes = number_buckets(map(TypeAdapter(Sizes).validate_json, distinct.to_pylist()))
        buckets = pa.array(numbers, pa.int32()).take(pc.index_in(self.samples["sizes"], distinct))
        samples, order = self.samples.append_column("bucket", buckets), self._identified[1]
        entries, rows = self.inventory.entries_of(keys.keys)
        shards = sorted(pc.unique(entries["shard"].take(rows)).to_pylist())
        tables = {
            "samples": (self._with_entries(block, keys) for block in in_order(samples, order)),
            "buckets": [table_of_rows([(json.dumps(own),) for own in sizes], SCHEMAS["buckets"])],
            "entries": map(_renumbered, in_order(entries, rows)),
            "keys": _table_of_keys(keys),
            "texts": in_order(samples.select(SCHEMAS["texts"].names), order),
            "shards": [table_of_rows(map(self.inventory.shards.__getitem__, shards), SCHEMAS["shards"])],
            "skipped": [table_of_rows([(s.source, s.reason) for s in sorted(self.skipped)], SCHEMAS["skipped"])],
        }
        if "thumbnail" in samples.column_names:
            blocks = in_order(samples.select(THUMBNAIL_SCHEMA.names), order)
            tables["thumbnails"] = (block.cast(THUMBNAIL_SCHEMA) for block in blocks)
        return tables

    def _with_entries(self, samples: pa.Table, keys: KeySet) -> pa.Table:
        """The manifest's columns for these samples, with the rows of their entries in place of keys."""
        table = samples.select(SCHEMAS["samples"].names + ["source_number"] * (len(self.recipe.sources) > 1))
        for name in self.recipe.inputs:
            if self.recipe.is_cached(name):
                rows = keys.numbers_of(keys_of_input(samples, name))
                offsets = samples[f"keys/{name}"].combine_chunks().offsets
                column = pa.ListArray.from_arrays(offsets, pa.array(rows, pa.int32(), mask=rows < 0))
            else:
                column = pa.repeat(pa.scalar([], pa.list_(pa.int32())), len(samples))
            table = table.append_column(f"inputs/{name}", column)
        return table


def _renumbered(entries: pa.Table) -> pa.Table:
    """Entries whose dictionaries do not depend on where they were found, so that equal manifests get equal ids."""
    for name in ("shard", "layout"):
        column = entries[name].cast(pa.string()).combine_chunks().dictionary_encode()
        entries = entries.set_column(entries.schema.get_field_index(name), name, column)
    return entries


def _table_of_keys(keys: KeySet) -> Iterator[pa.Table]:
    for start in range(0, len(keys), ROW_GROUP_ROWS):
        yield pa.table([pa.array(keys.keys[start : start + ROW_GROUP_ROWS]).cast(pa.string())], schema=SCHEMAS["keys"])
