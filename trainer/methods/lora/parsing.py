"""The tensors of a plain LoRA file, in any trainer's layout, as adapters of diffusers' layers.

Names are looked up among the model's own, as ComfyUI does. diffusers' converters guess where kohya's dots were, drop
what they do not know, and mix alphas up.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from peft.utils.other import get_pattern_key

from trainer.base.errors import UsageError
from trainer.families import Family
from trainer.families.inputs import Tensors
from trainer.families.loading.original import Stack
from trainer.families.lora import Adapter

_TENSOR = re.compile(
    r"(?P<layer>.+?)(?:\.alpha|[._]lora(?P<stream>[12]|_linear_layer)?[._](?P<matrix>up|down|A|B)(?:\.\w+)?\.weight)"
)
_ROLES = {"down": "down", "A": "down", "up": "up", "B": "up", None: "alpha"}
_RESPELLINGS = {  # in order, after dots have become underscores
    r"_orig_mod_|(?<=_)processor_(?=to_)": "",  # torch.compile's wrapper, and diffusers' attention processors
    r"^((base_model_|diffusion_)?model_|(lora_)?(unet_+|transformer_)|lycoris_)+": "",
    r"^(lora_)?(te|text_encoder)_?1?_(?!\d)(text_model_)?": "te1_",
    r"^(lora_)?(te|text_encoder)_?(\d)_(text_model_)?": r"te\3_",
    r"self_attn_to_(q|k|v|out)$": r"self_attn_\1_proj",
    r"to_out_0$": "to_out",
    r"processor_(qkv|proj)1$": r"img_attn_\1",  # XLabs
    r"processor_(qkv|proj)2$": r"txt_attn_\1",
    r"processor_qkv$": "linear1_qkv",
    r"processor_proj$": "linear2",
}
_TEXT = re.compile(r"te\d_")


class ParsedLora(NamedTuple):
    adapters: dict[str, Adapter]
    left_out: dict[str, list[str]]
    """The names of the tensors that are not in `adapters`, by the reason."""


def parse_tensors(
    family: Family, tensors: Tensors, settings: Mapping[str, Any], origin: str, *, with_text: bool
) -> ParsedLora:
    """`settings` are those of peft's config, each after its component's name, as in `transformer.lora_alpha`."""
    by_layer, left_out = defaultdict[str, Tensors](dict), defaultdict[str, list[str]](list)
    for name, tensor in sorted(tensors.items()):
        match = _TENSOR.fullmatch(name)
        layer = match["layer"] + (match["stream"] or "").removesuffix("_linear_layer") if match else name
        if reason := _reason_to_leave_out(family, _spelling(layer), with_text=with_text):
            left_out[reason].append(name)
        elif not match or (role := _ROLES[match["matrix"]]) in by_layer[layer]:
            raise UsageError(f"{origin} is not a plain LoRA: it has {name}.")
        elif not tensor.float().isfinite().all():
            raise UsageError(f"{origin} is damaged or has diverged: its {name} is not finite.")
        else:
            by_layer[layer][role] = tensor.float()
    if not by_layer:
        raise UsageError(f"{origin} has no LoRA for the {family.denoiser}.")

    shapes = family.lora.layers | (family.lora.text_layers if with_text else {})
    stacks, adapters, sources = _stacks_by_spelling(family, shapes), dict[str, Adapter](), dict[str, str]()
    for layer, found in by_layer.items():
        if not (stack := stacks.get(_spelling(layer))):
            raise UsageError(f"{origin} is not a LoRA for this {family.name} model, which has no layer {layer}.")
        parts = {part: shapes[part] for part in stack.parts}
        down, up = _matrices(found, list(parts.values()), f"{origin} is not a LoRA for this {family.name} model", layer)
        if "alpha" in found:
            scale = found["alpha"].item() / len(down)
        else:
            scale = _peft_scale(settings, *family.lora.locate(stack.parts[0]), len(down), origin)
        for part, adapter in _split(Adapter(down, stack.reordered(up) * scale), parts).items():
            if sources.setdefault(part, layer) != layer:
                raise UsageError(f"{origin} adapts {part} twice, as {sources[part]} and as {layer}.")
            adapters[part] = adapter
    return ParsedLora(adapters, dict(left_out))


def _spelling(layer: str) -> str:
    """What all the layouts' names for one layer have in common."""
    layer = layer.replace(".", "_")
    for pattern, replacement in _RESPELLINGS.items():
        layer = re.sub(pattern, replacement, layer)
    return layer


def _reason_to_leave_out(family: Family, spelling: str, *, with_text: bool) -> str | None:
    if spelling.startswith("bundle_emb_"):
        return "textual inversion embeddings, which are not used here"
    if not _TEXT.match(spelling):
        return None
    if not family.lora.text_layers:
        return f"for text encoders, which are not adapted in {family.name}"
    if not with_text:
        return "for text encoders, which only lora.init_from reads, and only with lora.text_encoder"
    return "for the text projection, where diffusers has no adapter" if "text_projection" in spelling else None


def _stacks_by_spelling(family: Family, shapes: Mapping[str, torch.Size]) -> dict[str, Stack]:
    stacks = {name: stack for name, stack in family.original.layers.items() if stack.parts[0] in shapes}
    stacks |= {f"{name}_qkv": Stack(stack.parts[:3]) for name, stack in stacks.items() if len(stack.parts) > 3}
    stacks |= {name: Stack((name,)) for name in shapes}
    return {_spelling(name): stack for name, stack in stacks.items()}


def _matrices(found: Tensors, shapes: list[torch.Size], refusal: str, layer: str) -> Adapter:
    """A layer's two matrices, shaped for these stacked weights. Files mix up linear layers and 1 x 1 convolutions."""
    if missing := [role for role in ("down", "up") if role not in found]:
        raise UsageError(f"{refusal}: its {layer} has no {missing[0]} matrix.")
    down, up, rows, columns = found["down"], found["up"], sum(shape[0] for shape in shapes), shapes[0][1:]
    rank = len(down) if down.ndim else 0
    fits = _sides(down.shape) == _sides((rank, *columns)) and _sides(up.shape) == (rows, rank)
    if not (rank and fits and ("alpha" not in found or found["alpha"].numel() == 1)):
        raise UsageError(
            f"{refusal}: its {layer} has the shapes {list(up.shape)} and {list(down.shape)}, "
            f"and the weight {[rows, *columns]}."
        )
    return Adapter(down.reshape(rank, *columns), up.reshape(rows, rank, *[1] * (len(columns) - 1)))


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[:2] if shape[2:] == (1, 1) else shape)


def _peft_scale(settings: Mapping[str, Any], component: str, layer: str, rank: int, origin: str) -> float:
    try:
        alphas = settings.get(f"{component}.alpha_pattern") or {}
        alpha = alphas.get(get_pattern_key(alphas, layer), settings.get(f"{component}.lora_alpha", rank))
        if math.isfinite(alpha):
            return float(alpha / (math.sqrt(rank) if settings.get(f"{component}.use_rslora") else rank))
    except (AttributeError, OverflowError, TypeError, re.error):
        pass
    raise UsageError(f"{origin} comes with peft settings whose alpha for {layer} is not a number.")


def _split(fused: Adapter, parts: Mapping[str, torch.Size]) -> dict[str, Adapter]:
    """The adapter of each part of a stack. This undoes `fuse`, by dropping the ranks that a part does not use."""
    adapters, keeps_all = {}, len(parts) == 1 or not fused.up.any()
    for part, up in zip(parts, fused.up.split([shape[0] for shape in parts.values()]), strict=True):
        if (used := up.flatten(1).any(dim=0) | keeps_all).any():
            adapters[part] = Adapter(fused.down[used], up[:, used].contiguous())
    return adapters
