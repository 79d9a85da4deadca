"""A LoRA file of any layout, as stock diffusers understands it."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import nn

from trainer import activity
from trainer.config import Config
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.inputs import Tensors
from trainer.families.loading.repository import fetch_file
from trainer.families.lora import (
    DOWN,
    UP,
    Adapter,
    Lora,
    adapter_from,
    flat_layout,
    is_text_layer,
    kohya_name,
    peft_name,
    stored_name,
)
from trainer.storage import LocalLocation, Location, is_url
from trainer.storage.local import scratch_folder
from trainer.storage.safetensors_header import read_header
from trainer.text import brief

log = logging.getLogger(__name__)
# diffusers warns that a LoRA has nothing for the text encoders even of a pipeline that has none.
logging.getLogger("diffusers.loaders.lora_base").addFilter(lambda record: "to NoneType" not in record.getMessage())

_MATRIX = re.compile(r"(?P<layer>.+?)[._](?:lora\d?[._](?:(?P<up>up|B)|down|A))(?:\.default)?\.weight")
_ORIGINAL = "diffusion_model."
_TEXT_ENCODERS = ("lora_te", "text_encoder", "te1.", "te2.")


def is_adapter_file(config: Config, path: str) -> bool:
    file = _locate(config, path, "--checkpoint")
    return not isinstance(file, LocalLocation) or bool(re.search(rb"lora\d?[._](up|B)|lokr_|hada_", read_header(file)))


def initial_lora(config: Config, family: Family) -> dict[str, Adapter]:
    path = config.lora.init_from if config.method == "lora" else None
    return read_lora(config, family, path, "lora.init_from", with_text=config.lora.text_encoder) if path else {}


def read_lora(config: Config, family: Family, path: str, key: str, *, with_text: bool) -> dict[str, Adapter]:
    file = _locate(config, path, key)
    with activity.phase("reading the LoRA"):
        return parse_lora(family, file.read(), f"{key}: {file}", with_text=with_text)


def relay_lora(read: Callable[[], Lora], relay: Callable[[Callable[[], bytes]], bytes]) -> dict[str, Adapter]:
    """Read a LoRA on one rank and send it to the others, so that only that rank needs the file."""
    tensors = safetensors.torch.load(relay(lambda: safetensors.torch.save(flat_layout(read()))))
    layers = [name.removesuffix(UP) for name in sorted(tensors) if name.endswith(UP)]
    return {layer: Adapter(tensors[layer + DOWN], tensors[layer + UP]) for layer in layers}


def parse_lora(family: Family, data: bytes, origin: str, *, with_text: bool = False) -> dict[str, Adapter]:
    try:
        tensors = {name: tensor.float() for name, tensor in safetensors.torch.load(data).items()}
    except SafetensorError as error:
        raise UsageError(f"Cannot read {origin}. Is its download complete? {error}") from None
    metadata = json.loads(read_header(data)).get("__metadata__")
    for_text = [name for name in tensors if name.startswith(_TEXT_ENCODERS)]
    if for_text and not (with_text and family.lora.text_layers):
        log.warning("The %d tensors for text encoders in %s are left out.", len(for_text), origin)
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TEXT_ENCODERS)}
    if others := [name for name in tensors if not (_MATRIX.fullmatch(name) or name.endswith(".alpha"))]:
        raise UsageError(f"{origin} is not a plain LoRA: it has {others[0]}.")
    ups = {name: match["layer"] for name in tensors if (match := _MATRIX.fullmatch(name)) and match["up"]}
    if not ups:
        raise UsageError(f"{origin} has no LoRA for the {family.denoiser}.")
    rows = sum(len(tensors[name]) for name in ups)
    _fold_alphas(tensors, ups)
    try:
        return _load_completely(family, tensors, metadata, rows, origin)
    except UsageError:
        if not all(name.startswith(_ORIGINAL) and _MATRIX.fullmatch(name) for name in tensors):
            raise
    # For some families, diffusers knows the original's layers only in kohya's spelling.
    respelt = {}
    for match in filter(None, map(_MATRIX.fullmatch, tensors)):
        layer = kohya_name(match["layer"].removeprefix(_ORIGINAL))
        respelt[f"{layer}.lora_{'up' if match['up'] else 'down'}.weight"] = tensors[match[0]]
    return _load_completely(family, respelt, None, rows, origin)


def as_diffusers_loads(family: Family, tensors: Tensors, metadata: dict[str, str] | None, origin: str) -> Lora:
    parts = {family.denoiser: _with_dummy_weights(family.components.on_meta_device(family.denoiser))}
    if any(name.startswith(_TEXT_ENCODERS) for name in tensors):
        parts |= {name: family.components.load(name, torch.float32) for name in family.components.text_encoders}
    with scratch_folder() as scratch, torch.random.fork_rng(devices=[]):
        safetensors.torch.save_file(tensors, scratch.path / "lora.safetensors", metadata)  # which may hold alpha
        options = {"weight_name": "lora.safetensors", "adapter_name": "read"}
        try:
            family.lora.load_into(parts, str(scratch), is_lokr=any(".lokr_" in name for name in tensors), **options)
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{origin} is not a LoRA for this {family.name} model: {brief(error)}") from None
    return {
        name: adapter_from(
            {stored_name(key, "read"): p.data for key, p in layer.named_parameters(name)}, name, layer.scaling["read"]
        )
        for component, model in parts.items()
        for name, layer in model.named_modules(prefix=component * is_text_layer(component))
        if isinstance(layer, BaseTunerLayer)
    }


def _load_completely(
    family: Family, tensors: Tensors, metadata: dict[str, str] | None, rows: int, origin: str
) -> dict[str, Adapter]:
    found = as_diffusers_loads(family, _with_dotted_names(family, tensors), metadata, origin)
    lora = {layer: adapter for layer, adapter in found.items() if isinstance(adapter, Adapter)}
    # diffusers ignores what it has no place for. Splitting a fused layer keeps the count of rows.
    if (loaded := sum(len(adapter.up) for adapter in lora.values())) != rows:
        raise UsageError(f"{origin} is not a LoRA for this {family.name} model: only {loaded / rows:.0%} of it fits.")
    family.lora.check_fits(lora, origin)
    return lora


def _locate(config: Config, path: str, key: str) -> Location:
    if not is_url(path) or path.startswith("https://huggingface.co/"):
        return LocalLocation(fetch_file(path, key))
    if not (file := config.locate(path)).info():
        raise UsageError(f"{key}: there is no file {file}.")
    return file


def _fold_alphas(tensors: Tensors, ups: dict[str, str]) -> None:
    """Multiply alpha into `up`. diffusers' converters drop it, mix alphas up, or refuse one beside peft's names."""
    for name, layer in ups.items():
        if (alpha := tensors.pop(f"{layer}.alpha", None)) is not None:
            rank = tensors[name].shape[1]
            tensors[name] = tensors[name] * (alpha.item() / rank)
            if layer.startswith("lora_transformer_"):  # the one layout whose converter insists on it
                tensors[f"{layer}.alpha"] = torch.tensor(float(rank))


def _with_dotted_names(family: Family, tensors: Tensors) -> Tensors:
    """Looks kohya's flattened names up, as ComfyUI does. diffusers guesses where the dots were, which can fail."""
    for_text = family.lora.text_layers if any(name.startswith(_TEXT_ENCODERS) for name in tensors) else {}
    layers = {kohya_name(layer): peft_name(layer, f"{family.denoiser}.") for layer in (*family.lora.layers, *for_text)}
    layers |= {name.replace("lora_te_", "lora_te1_"): layer for name, layer in layers.items()}
    if not all(name.partition(".")[0] in layers for name in tensors):
        return tensors
    matrices = filter(None, map(_MATRIX.fullmatch, tensors))
    return {layers[match["layer"]] + (UP if match["up"] else DOWN): tensors[match[0]] for match in matrices}


def _with_dummy_weights(model: Any) -> Any:
    """The meta model on the CPU, with every weight a view of one zero, so that it takes no memory."""
    views = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in model.state_dict().items()}
    nn.Module.load_state_dict(model.requires_grad_(False), views, assign=True)
    return model
