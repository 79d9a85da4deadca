"""LoRA files for diffusers and for ComfyUI."""

import json

import safetensors.torch
import torch

from trainer.config import Config
from trainer.errors import RunError, UsageError
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.export.reading import parse_lora
from trainer.export.trained import Trained
from trainer.families.base import Family, Tensors
from trainer.families.lora import Adapter, Lora, peft_layout
from trainer.storage import Location


def export_lora(config: Config, family: Family, trained: Trained, folder: Location) -> list[Location]:
    lora = {
        layer: Adapter(*(cast_for_export(layer, matrix, config.export.dtype) for matrix in adapter))
        for layer, adapter in trained.lora.items()
    }
    metadata = describe_export(config, family, trained, is_lora=True) | family.lora_metadata
    layouts = {
        folder / "pytorch_lora_weights.safetensors": peft_layout(lora, f"{family.denoiser}."),
        folder / "lora.comfy.safetensors": family.comfy_layout(lora),
    }
    for file, tensors in layouts.items():
        file.write(_serialise(tensors, metadata))
        _check_reads_back(family, file, lora)
    return list(layouts)


def _serialise(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    """With a sorted header. safetensors shuffles it, and people tell LoRAs apart by their files' hashes."""
    own = {name: tensor.clone() for name, tensor in tensors.items()}  # the parts of a fused layer can share memory
    data = safetensors.torch.save(own, metadata)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data[end:]


def _check_reads_back(family: Family, file: Location, expected: Lora) -> None:
    """Compares what each layer adds to a few random inputs, since a layout may fuse and split the matrices."""
    try:
        found = parse_lora(family, file.read(), str(file))
    except UsageError as error:
        raise RunError(f"An export does not read back. The checkpoint is safe. {error}") from None
    chance = torch.Generator().manual_seed(0)
    for layer in sorted({*expected, *found}):
        inputs = torch.randn(family.layers[layer][1:].numel(), 4, generator=chance)
        ours, theirs = (lora[layer].times(inputs) if layer in lora else torch.zeros(()) for lora in (expected, found))
        if not (ours - theirs).norm() <= 1e-4 * ours.norm():
            raise RunError(
                f"{file} reads back with other weights for {layer} than were trained. The checkpoint is safe."
            )
