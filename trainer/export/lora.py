"""LoRA files for diffusers and for ComfyUI."""

import json
from functools import cache

import safetensors.torch
import torch

from trainer import activity
from trainer.config import Config
from trainer.errors import RunError, UsageError
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.families.base import Family
from trainer.families.inputs import Tensors
from trainer.families.lora import MAGNITUDE, Adapter, Dora, Lora, adapter_from, flat_layout, is_text_layer, peft_layout
from trainer.model.lokr import METADATA_KEY, lokr_settings
from trainer.model.lora_files import as_diffusers_loads, parse_lora
from trainer.model.trained import Trained
from trainer.storage import Location
from trainer.storage.safetensors_header import HEADER_START, read_header

DIFFUSERS_FILE, COMFY_FILE = "pytorch_lora_weights.safetensors", "lora.comfy.safetensors"


def lora_file_names(family: Family) -> list[str]:
    return [DIFFUSERS_FILE] if family.lora.comfy_prefix is None else [DIFFUSERS_FILE, COMFY_FILE]


def export_lora(config: Config, family: Family, trained: Trained, folder: Location) -> list[Location]:
    cast = {name: cast_for_export(name, t, config.export.dtype) for name, t in flat_layout(trained.lora).items()}
    lora = {layer: adapter_from(cast, layer) for layer in trained.lora}
    metadata = describe_export(config, family, trained, is_lora=True) | family.lora.metadata
    layouts = {folder / DIFFUSERS_FILE: peft_layout(lora, f"{family.denoiser}.")}
    if COMFY_FILE in lora_file_names(family):
        layouts[folder / COMFY_FILE] = _comfy_layout(family, lora)
    if settings := lokr_settings(family, lora):
        metadata[METADATA_KEY] = json.dumps(settings)
    for file, tensors in layouts.items():
        file.write(_serialise(tensors, metadata))
    plain = {layer: adapter for layer, adapter in lora.items() if isinstance(adapter, Adapter)}
    try:
        for file in layouts if plain else ():
            _check_outputs(family, file, plain)
        if not plain:  # diffusers does not read these kinds as ComfyUI does, so it can vouch only for its own file
            _check_tensors(family, folder / DIFFUSERS_FILE, lora, metadata)
    except UsageError as error:
        raise RunError(f"An export does not read back. The checkpoint is safe. {error}") from None
    return list(layouts)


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
    header = json.dumps(json.loads(shuffled), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(HEADER_START, "little") + header + data[HEADER_START + len(shuffled) :]


def _check_outputs(family: Family, file: Location, expected: dict[str, Adapter]) -> None:
    """Compares what each layer adds to a few random inputs, since a layout may fuse and split the matrices."""
    found = parse_lora(family, file.read(), str(file), with_text=any(map(is_text_layer, expected)))
    generator = torch.Generator().manual_seed(0)
    for layer, adapter in sorted((found | expected).items()):
        inputs = torch.randn(adapter.down[0].numel(), 4, generator=generator)
        ours, theirs = (lora[layer].times(inputs) if layer in lora else torch.zeros(()) for lora in (expected, found))
        if not ours.norm().isfinite():
            remedy = (
                "Export an earlier one with `steadytune export --checkpoint`, and lower optimizer.lr for the next run."
            )
            raise RunError(f"The weights of {layer} have diverged in this checkpoint. {remedy}")
        if not (ours - theirs).norm() <= 1e-4 * ours.norm():
            raise _misread(file, layer)


def _check_tensors(family: Family, file: Location, expected: Lora, metadata: dict[str, str]) -> None:
    found = flat_layout(as_diffusers_loads(family, safetensors.torch.load(file.read()), metadata, str(file)))
    for name, tensor in flat_layout(expected).items():
        if name not in found or not torch.equal(found[name], tensor.float()):
            raise _misread(file, name)


def _misread(file: Location, layer: str) -> RunError:
    return RunError(f"{file} reads back with other weights for {layer} than were trained. The checkpoint is safe.")
