"""LoRA files for diffusers and for ComfyUI."""

import json
from functools import cache

import safetensors.torch
import torch

from trainer.base import activity
from trainer.base.errors import RunError, UsageError
from trainer.config import Config
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.export.read_back import check_in_diffusers, check_outputs
from trainer.families.base import Family
from trainer.families.inputs import Tensors
from trainer.families.lora import MAGNITUDE, Adapter, Dora, Lora, adapter_from, flat_layout, peft_layout
from trainer.methods.lora.files import COMFY_FILE, DIFFUSERS_FILE
from trainer.methods.lora.lokr import METADATA_KEY, lokr_settings
from trainer.model.trained import Trained
from trainer.storage import LocalLocation
from trainer.storage.safetensors_header import HEADER_START, encode_header, read_header


def lora_file_names(family: Family) -> list[str]:
    return [DIFFUSERS_FILE] if family.lora.comfy_prefix is None else [DIFFUSERS_FILE, COMFY_FILE]


def export_lora(config: Config, family: Family, trained: Trained, folder: LocalLocation) -> list[str]:
    own = _cast(trained.lora, config)
    lora = _cast(family.lora.without_loha(own), config)
    metadata = describe_export(config, family, trained, is_lora=True) | family.lora.metadata
    layouts = {folder / DIFFUSERS_FILE: peft_layout(lora, f"{family.denoiser}.")}
    if COMFY_FILE in lora_file_names(family):
        layouts[folder / COMFY_FILE] = _comfy_layout(family, own)
    if settings := lokr_settings(family, lora):
        metadata[METADATA_KEY] = json.dumps(settings)
    for file, tensors in layouts.items():
        file.write(_serialise(tensors, metadata))
    plain = {layer: adapter for layer, adapter in lora.items() if isinstance(adapter, Adapter)}
    try:
        for file in list(layouts)[: 1 + all(isinstance(a, Adapter) for a in own.values())] if plain else ():
            check_outputs(family, file, plain)
        check_in_diffusers(family, folder / DIFFUSERS_FILE, lora, metadata)
    except UsageError as error:
        raise RunError(f"An export does not read back. The checkpoint is safe. {error}") from None
    return lora_file_names(family)


def _cast(lora: Lora, config: Config) -> Lora:
    cast = {name: cast_for_export(name, tensor, config.export.dtype) for name, tensor in flat_layout(lora).items()}
    return {layer: adapter_from(cast, layer) for layer in lora}


def _comfy_layout(family: Family, lora: Lora) -> Tensors:
    load, adapters = cache(family.components.load), dict(lora)
    for layer, adapter in lora.items():
        if isinstance(adapter, Dora):
            component, name = family.lora.locate(layer)
            scale = adapter.comfy_scale(load(component).get_submodule(name).weight)
            adapters[layer] = adapter._replace(magnitude=scale)
            activity.current().advance(0)
    return {name.replace(MAGNITUDE, ".dora_scale"): t for name, t in family.lora.for_comfy(adapters).items()}


def _serialise(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    """A safetensors file with a sorted header. The library shuffles it, and people identify LoRAs by file hash."""
    # Copies, because the parts of a fused layer can share memory.
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    data = safetensors.torch.save(own, metadata)
    shuffled = read_header(data)
    return encode_header(json.loads(shuffled)) + data[HEADER_START + len(shuffled) :]
