"""From the names that tensors have in a file to those of diffusers' and transformers' classes."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from diffusers.loaders import single_file_utils as converters
from torch import Tensor

from trainer.families.loading.single_file import DENOISER_PREFIX

State = dict[str, Tensor]

COPY = " (a second copy)"
"""The ending of a name that another tensor has too."""
FLUX1_FUSED_ROWS = 7 * 3072
"""The rows of the published `linear1`, which the converter splits at fixed sizes."""

# What transformers' versions, ComfyUI and LDM put before the same tensor's name
_WRAPPERS = re.compile(r"^((transformer|model|language_model|text_model)\.)+")
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OPEN_CLIP = {
    r"^positional_embedding": "embeddings.position_embedding.weight",
    r"^token_embedding": "embeddings.token_embedding",
    r"^ln_final": "final_layer_norm",
    r"^resblocks": "encoder.layers",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"c_fc": "fc1",
    r"c_proj": "fc2",
}
_WAN_RESNET = {"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"}
_WAN_RESNET |= {"shortcut": "conv_shortcut"}
_NOT_CONVERTED = ("bn.", "norm_final.")  # the converters would drop these


def plain_name(name: str) -> str:
    """A name without the differences that the libraries even out when they load a folder."""
    name = re.sub(r"(?<=attentions\.\d\.)(query|key|value|proj_attn)(?=\.)", lambda old: _OLD_ATTENTION[old[0]], name)
    return _WRAPPERS.sub("", name)


def plainly_named(tensors: Iterable[tuple[str, Tensor]]) -> State:
    """The last of two tensors with the same plain name gets it."""
    state: State = {}
    for name, tensor in tensors:
        if (name := plain_name(name)) in state:
            state[name + COPY] = state[name]
        state[name] = tensor
    return state


def _clip(state: State, config: dict[str, Any]) -> State:
    converted = {}
    for name, tensor in state.items():
        name = plain_name(name)
        for pattern, replacement in _OPEN_CLIP.items():
            name = re.sub(pattern, replacement, name)
        if name == "text_projection":  # OpenCLIP multiplies by it from the right
            converted["text_projection.weight"] = tensor.T
        elif "in_proj_" in name:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            converted |= {name.replace("in_proj_", f"{letter}_proj."): part for letter, part in parts}
        elif name != "text_projection.weight" or name not in converted:
            converted[name] = tensor
    return converted


def _unet(state: State, config: dict[str, Any]) -> State:
    return converters.convert_ldm_unet_checkpoint({DENOISER_PREFIX + name: t for name, t in state.items()}, config)


def _vae(state: State, config: dict[str, Any]) -> State:
    """FLUX.2's original has its quant_conv inside the encoder, and its post_quant_conv inside the decoder."""
    moved = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", name): tensor for name, tensor in state.items()}
    return converters.convert_ldm_vae_checkpoint(moved, config)


def _wan_vae(state: State, config: dict[str, Any]) -> State:
    """The converter does not know the 5B model's VAE, which nests its layers in blocks."""
    nested = {}
    for name in list(state):
        if match := re.fullmatch(r"(\w+)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(.*)\.(\w+)", name):
            coder, way, block, number, layer, leaf = match.groups()
            inner = f"resnets.{number}.{_WAN_RESNET[layer]}" if layer in _WAN_RESNET else f"{way}sampler.{layer}"
            nested[f"{coder}.{way}_blocks.{block}.{inner}.{leaf}"] = state.pop(name)
    return converters.convert_wan_vae_to_diffusers(state, config=config) | nested


def _flux1(state: State, config: dict[str, Any]) -> State:
    for name in [name for name in state if name.endswith("_norm.weight")]:  # as ComfyUI saves them
        state[name.removesuffix("weight") + "scale"] = state.pop(name)
    # The converter splits these at the published model's width, whatever the config's.
    fused = {
        name: tensor
        for name, tensor in state.items()
        if re.fullmatch(r"single_blocks\.\d+\.linear1\.(weight|bias)", name)
    }
    state |= dict.fromkeys(fused, torch.empty(FLUX1_FUSED_ROWS, device="meta"))
    converted = converters.convert_flux_transformer_checkpoint_to_diffusers(state)
    for name, tensor in fused.items():
        parts = tensor.split([len(tensor) // 7 * share for share in (1, 1, 1, 4)])
        for layer, part in zip(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), parts, strict=True):
            converted[name.replace("_blocks", "_transformer_blocks").replace("linear1", layer)] = part
    return converted


class _Layout(NamedTuple):
    sign: str
    """A pattern that only names in the original layout match."""
    convert: Callable[..., State]


# diffusers has no public way to call a converter alone.
LAYOUTS = {
    "AutoencoderKL": _Layout(r"coder\.(down|up)\.", _vae),
    "AutoencoderKLFlux2": _Layout(r"coder\.(down|up)\.", _vae),
    "AutoencoderKLQwenImage": _Layout(r"\.downsamples\.", converters.convert_wan_vae_to_diffusers),
    "AutoencoderKLWan": _Layout(r"\.downsamples\.", _wan_vae),
    "CLIPTextModel": _Layout(r"resblocks\.|text_projection$", _clip),
    "CLIPTextModelWithProjection": _Layout(r"resblocks\.|text_projection$", _clip),
    "FluxTransformer2DModel": _Layout(r"^double_blocks\.", _flux1),
    "Flux2Transformer2DModel": _Layout(
        r"^double_blocks\.", converters.convert_flux2_transformer_checkpoint_to_diffusers
    ),
    "SD3Transformer2DModel": _Layout(r"^joint_blocks\.", converters.convert_sd3_transformer_checkpoint_to_diffusers),
    "UNet2DConditionModel": _Layout(r"^input_blocks\.", _unet),
    "WanTransformer3DModel": _Layout(r"\.self_attn\.", converters.convert_wan_transformer_to_diffusers),
    "ZImageTransformer2DModel": _Layout(
        r"^x_embedder\.|\.qkv\.", converters.convert_z_image_transformer_checkpoint_to_diffusers
    ),
}


def convert(state: State, class_name: str, config: dict[str, Any]) -> State:
    """Every tensor by its plain name. Those that a converter has no place for keep the names that they came with.

    Each result comes from one tensor alone, so any of them may be on the meta device.
    """
    layout = LAYOUTS.get(class_name)
    if not (layout and any(re.search(layout.sign, name) for name in state)):
        return plainly_named(state.items())
    rest = {name: tensor for name, tensor in state.items() if not name.startswith(_NOT_CONVERTED)}
    passed = [(name, tensor) for name, tensor in state.items() if name not in rest]
    converted = layout.convert(rest, config=config)
    # A converter either pops the tensors that it uses, or returns them or their views.
    used = {tensor.untyped_storage() for tensor in converted.values()}
    unused = [(name, tensor) for name, tensor in rest.items() if tensor.untyped_storage() not in used]
    return plainly_named([*unused, *passed, *converted.items()])
