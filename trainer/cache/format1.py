"""Reads a manifest of cache format 1, where a sample was a latent, a mask and a text, as one of today's format."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.cache.keys import InputRecipe


def upgrade_marker(marker: dict[str, Any]) -> dict[str, Any]:
    old = marker["recipe"]["encoders"]
    family, dtypes = old["family"], old["precisions"]
    vae = {"fingerprint": old["vae"], "configs": {"vae": old["vae_config"]}}
    vae["precisions"] = dtypes["vae"], dtypes["stored_latents"]
    text = {"fingerprint": old["text"], "settings": old["text_settings"]}
    text["precisions"] = dtypes["text_encoder"], dtypes["stored_text"]
    inputs = {
        name: InputRecipe.model_validate(values | {"name": name, "family": family, "fields": [field]})
        for name, field, values in (("latent", "image", vae), ("mask", "mask", vae), ("text", "caption", text))
    }
    prompts = marker["prompts"] | {inputs["text"].key(None): marker["unconditional"]}
    return marker | {"prompts": prompts, "recipe": marker["recipe"] | {"family": family, "inputs": inputs}}


def upgrade_table(name: str, read: Callable[[str], pa.Table], unconditional: int) -> pa.Table:
    """`read` gives a stored table, and `unconditional` is the entry of a dropped caption."""
    if name not in ("samples", "buckets"):
        return read(name)
    samples = read("samples")
    views, captions = (samples[column].combine_chunks() for column in ("views", "captions"))
    firsts = views.values.take(views.offsets[:-1])
    heights, widths = (firsts.field(side).to_numpy().astype(np.int64) for side in ("height", "width"))
    sizes, buckets = np.unique(heights << 32 | widths, return_inverse=True)
    if name == "buckets":
        return pa.table({"sizes": [json.dumps({"image": divmod(size, 1 << 32)}) for size in sizes.tolist()]})
    if len(captions.values):  # none with cache.captions off
        ends = captions.offsets.to_numpy()
        entries = np.insert(captions.values.to_numpy(), ends[1:], unconditional)
        captions = pa.ListArray.from_arrays(ends + np.arange(len(ends)), entries)
    return pa.table(
        {
            **{column: samples[column] for column in ("repeats", "weight", "views")},
            "bucket": buckets.astype(np.int32),
            "inputs/latent": pa.ListArray.from_arrays(views.offsets, views.values.field("entry")),
            "inputs/mask": pa.ListArray.from_arrays(views.offsets, views.values.field("mask")),
            "inputs/text": captions,
        }
    )
