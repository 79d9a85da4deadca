"""What diffusers needs to load a LoKr. Left to guess from the shapes, it fails on convolutions and some factors."""

import re
from typing import Any

from peft.tuners.lokr.layer import factorization

from trainer.families import Family
from trainer.families.lora import Kronecker, Lora

METADATA_KEY = "lora_adapter_metadata"


def lokr_settings(family: Family, lora: Lora) -> dict[str, Any]:
    """peft's LoKr settings, as a file's metadata holds them. Empty for other kinds of adapter."""
    adapters = {layer: adapter for layer, adapter in lora.items() if isinstance(adapter, Kronecker)}
    if not adapters:
        return {}
    splits = {
        split for layer, a in adapters.items() for split in zip(family.lora.layers[layer], a.first.shape, strict=False)
    }
    candidates = (-1, *range(2, max(splits)[0] + 1))
    factor = next(n for n in candidates if all(factorization(side, n)[0] == part for side, part in splits))
    ranks = {
        f"^{re.escape(layer)}": a.second[0].shape[1] if len(a.second) == 2 else max(a.second[0].shape)
        for layer, a in adapters.items()
    }
    settings = {
        "target_modules": "|".join(map(re.escape, adapters)),
        "decompose_factor": factor,
        "rank_pattern": ranks,
        "alpha_pattern": ranks,
    }
    return {f"{family.denoiser}.{key}": value for key, value in settings.items()}
