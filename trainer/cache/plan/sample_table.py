"""A data set's samples as Arrow columns, and their order and identity."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.base.digests import digest_list
from trainer.cache.keys import reads_caption, reads_each_reference
from trainer.cache.manifest import SCHEMAS, Recipe, sizes_of
from trainer.cache.plan.key_set import Keys, KeySet, as_keys, keys_of_column
from trainer.cache.tables import ROW_GROUP_ROWS, rows_of_table, table_of_rows
from trainer.data.buckets import View

_SCHEMA = pa.schema(
    [
        *(SCHEMAS["samples"].field(name) for name in ("repeats", "weight", "views")),
        *SCHEMAS["texts"],
        ("digest", pa.string()),
        ("sizes", pa.dictionary(pa.int32(), pa.string())),
        ("references", pa.int32()),
        ("source_number", pa.int32()),
    ]
)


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


def tabulate(samples: Iterable[Sample], recipe: Recipe) -> pa.Table:
    """A row for each sample, with each input's keys in a column `keys/<name>`."""
    rows = (
        (
            *(sample.repeats, sample.weight, [view.geometry for view in sample.views]),
            *(sample.source, sample.captions, sample.is_regularisation, sample.digest),
            *(json.dumps(sizes_of(sample.views[0], sample.references)), len(sample.references), sample.source_number),
            *(sample.keys[name] for name in recipe.inputs),
        )
        for sample in samples
    )
    keys = [(f"keys/{name}", pa.list_(pa.string())) for name in recipe.inputs]
    return table_of_rows(rows, pa.schema([*_SCHEMA, *keys]))


def keys_of_input(samples: pa.Table, name: str) -> Keys:
    """The input's keys, sample after sample."""
    return keys_of_column(pc.list_flatten(samples[f"keys/{name}"]))


def needed_keys(samples: pa.Table, recipe: Recipe, prompts: Iterable[str] = ()) -> KeySet:
    """The keys that the cache must hold for these samples and prompts."""
    cached = filter(recipe.is_cached, recipe.inputs)
    return KeySet(as_keys(prompts), *(keys_of_input(samples, name) for name in cached))


def in_order(table: pa.Table, order: NDArray[np.intp]) -> Iterator[pa.Table]:
    """The rows in that order, a Parquet row group at a time, which spares a copy of the whole."""
    return (table.take(order[start : start + ROW_GROUP_ROWS]) for start in range(0, len(order), ROW_GROUP_ROWS))


def identify(samples: pa.Table, recipe: Recipe) -> tuple[str, NDArray[np.intp]]:
    """The data set's identity, and its samples' order by content, which does not depend on paths."""
    # Identities sort by the latent's key first, so only the copies of one image have to be compared in Python.
    by_latent = np.argsort(keys_of_column(pc.list_element(samples["keys/latent"], 0)), kind="stable")
    names = [*SCHEMAS["texts"].names, "repeats", "weight", "views", "references"]
    names += [f"keys/{name}" for name in recipe.inputs]
    rows = chain.from_iterable(map(rows_of_table, in_order(samples.select(names), by_latent)))
    numbered = zip((dict(zip(names, row, strict=True)) for row in rows), map(int, by_latent), strict=True)
    order = np.empty_like(by_latent)

    def identities() -> Iterator[tuple]:
        place = 0
        for _, copies in groupby(numbered, lambda item: item[0]["keys/latent"][0]):
            ranked = [(_identity(s, recipe), s["captions"], s["source"], s["regularisation"], n) for s, n in copies]
            for identity, *_, number in sorted(ranked):
                order[place], place = number, place + 1
                yield identity

    return digest_list(identities()), order


def _identity(sample: dict[str, Any], recipe: Recipe) -> tuple:
    """The parts of a sample that affect training. Checkpoints hold a hash of these, so the form must never change."""
    by_view, by_reference, by_caption = [], [], list[str]()
    for name, kind in recipe.inputs.items():
        keys = sample[f"keys/{name}"]
        if reads_caption(kind):  # less the dropped caption's, which follow from the others
            by_caption += [key for number, key in enumerate(keys, 1) if number % (len(sample["captions"]) + 1)]
        elif reads_each_reference(kind):
            by_reference += [keys[number :: sample["references"]] for number in range(sample["references"])]
        else:
            by_view.append(keys)
    geometries = [tuple(view.values()) for view in sample["views"]]
    return tuple(zip(*by_view, geometries, *by_reference, strict=True)), by_caption, sample["repeats"], sample["weight"]
