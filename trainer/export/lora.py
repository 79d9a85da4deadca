"""LoRA files for diffusers and for ComfyUI."""

import safetensors.torch
import torch

from trainer.config import Config
from trainer.export.casting import cast_for_export
from trainer.families.base import Family, Tensors
from trainer.storage import Location

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def export_lora(config: Config, family: Family, weights: Tensors, folder: Location) -> list[Location]:
    # Loaders disagree on where alpha is kept, and all assume alpha = rank when they miss it.
    # With the scale multiplied into B, that assumption is right.
    folded = {name: tensor * config.lora.scale if name.endswith(_UP) else tensor for name, tensor in weights.items()}
    folded = cast_for_export(folded, config.export.dtype)
    layouts = {"pytorch_lora_weights.safetensors": folded, "lora.comfy.safetensors": _kohya_layout(folded)}
    for name, tensors in layouts.items():
        (folder / name).write(safetensors.torch.save(tensors, metadata={"format": "pt"}))
    return [folder / name for name in layouts]


def _kohya_layout(weights: Tensors) -> Tensors:
    tensors = {}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        down, key = weights[layer + _DOWN], f"lora_{layer.replace('.', '_')}"
        tensors[f"{key}.lora_down.weight"] = down
        tensors[f"{key}.lora_up.weight"] = weights[layer + _UP]
        tensors[f"{key}.alpha"] = torch.tensor(float(down.shape[0]))
    return tensors
