"""Reads a manifest of cache format 1 as one of today's format.

In format 1, a sample was always a latent, a mask and a text. Their entries stood in the columns `views` and `captions`,
and there was no table of buckets.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.cache.keys import InputRecipe
from trainer.families.inputs import Precisions


def upgrade_marker(marker: dict[str, Any]) -> dict[str, Any]:
    """The values of a format 1 `manifest.json`, with its encoders described as inputs."""
    encoders = marker["recipe"]["encoders"]
    family = encoders["family"]
    dtypes = encoders["precisions"]
    latent = InputRecipe(
        name="latent",
        family=family,
        fields=("image",),
        fingerprint=encoders["vae"],
        configs={"vae": encoders["vae_config"]},
        precisions=Precisions(dtypes["vae"], dtypes["stored_latents"]),
    )
    mask = latent.model_copy(update={"name": "mask", "fields": ("mask",)})
    text = InputRecipe(
        name="text",
        family=family,
        fields=("caption",),
        fingerprint=encoders["text"],
        settings=encoders["text_settings"],
        precisions=Precisions(dtypes["text_encoder"], dtypes["stored_text"]),
    )
    recipe = marker["recipe"] | {"family": family, "inputs": {"latent": latent, "mask": mask, "text": text}}
    prompts = marker["prompts"] | {text.key(None): marker["unconditional"]}
    return marker | {"prompts": prompts, "recipe": recipe}


def upgrade_table(name: str, read_stored: Callable[[str], pa.Table], unconditional: int) -> pa.Table:
    """The table of that name in today's form. `unconditional` is the row of the entry for a dropped caption."""
    if name not in ("samples", "buckets"):
        return read_stored(name)
    samples = read_stored("samples")
    views = samples["views"].combine_chunks()

    # Format 1 stored no buckets. Height and width go into one number, which sorts as the pair does.
    first_views = views.values.take(views.offsets[:-1])
    heights = first_views.field("height").to_numpy().astype(np.int64)
    widths = first_views.field("width").to_numpy().astype(np.int64)
    sizes, buckets = np.unique(heights << 32 | widths, return_inverse=True)
    if name == "buckets":
        return pa.table({"sizes": [json.dumps({"image": divmod(size, 1 << 32)}) for size in sizes.tolist()]})

    return pa.table(
        {
            "repeats": samples["repeats"],
            "weight": samples["weight"],
            "views": samples["views"],
            "bucket": buckets.astype(np.int32),
            "inputs/latent": pa.ListArray.from_arrays(views.offsets, views.values.field("entry")),
            "inputs/mask": pa.ListArray.from_arrays(views.offsets, views.values.field("mask")),
            "inputs/text": _append_to_each(samples["captions"].combine_chunks(), unconditional),
        }
    )


def _append_to_each(captions: pa.ListArray, unconditional: int) -> pa.ListArray:
    if not len(captions.values):  # cache.captions was off
        return captions
    offsets = captions.offsets.to_numpy()
    entries = np.insert(captions.values.to_numpy(), offsets[1:], unconditional)
    return pa.ListArray.from_arrays(offsets + np.arange(len(offsets)), entries)
