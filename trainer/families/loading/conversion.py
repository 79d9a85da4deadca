"""Converting between the names that tensors have in single files and those of diffusers' and transformers' classes.

`convert` reads any component, mostly with diffusers' converters. The `*_layout` functions go the other way for SD and
SDXL, whose single files have the names of the LDM repository.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from diffusers.loaders import single_file_utils as converters
from torch import Tensor

from trainer.families.loading.single_file import DENOISER_PREFIX

StateDict = dict[str, Tensor]
RenamingRules = dict[str, str | Callable[[re.Match[str]], str]]
"""Patterns and their replacements, as `re.sub` takes them. They are applied in order."""

SECOND_COPY = " (a second copy)"
"""What is appended to a tensor's plain name if a later tensor of its file has the same one."""
FLUX1_FUSED_ROWS = 7 * 3072
"""The rows of `linear1` in the published FLUX.1. diffusers' converter splits that layer at fixed sizes."""

# What transformers' versions, ComfyUI and LDM put before the same tensor's name.
_WRAPPERS = re.compile(r"^((transformer|model|language_model|text_model)\.)+")
_OLD_ATTENTION = re.compile(r"(?<=attentions\.\d\.)(query|key|value|proj_attn)(?=\.)")
_FROM_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_FROM_OPEN_CLIP: RenamingRules = {
    r"^positional_embedding": "embeddings.position_embedding.weight",
    r"^token_embedding": "embeddings.token_embedding",
    r"^ln_final": "final_layer_norm",
    r"^resblocks": "encoder.layers",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"c_fc": "fc1",
    r"c_proj": "fc2",
}
_FROM_WAN_RESNET = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}
_TO_LDM_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_NOT_CONVERTED = ("bn.", "norm_final.")  # diffusers' converters would drop these


def plain_name(name: str) -> str:
    """A tensor's name without the differences that the libraries even out when they load a folder.

    `text_model.encoder.layers.0.mlp.fc1.weight` becomes `encoder.layers.0.mlp.fc1.weight`.
    """
    name = _OLD_ATTENTION.sub(lambda old: _FROM_OLD_ATTENTION[old[0]], name)
    return _WRAPPERS.sub("", name)


def by_plain_names(tensors: Iterable[tuple[str, Tensor]]) -> StateDict:
    """The tensors by their plain names. Of two with the same plain name, the first is kept as its `SECOND_COPY`."""
    state: StateDict = {}
    for stored_name, tensor in tensors:
        name = plain_name(stored_name)
        if name in state:
            state[name + SECOND_COPY] = state[name]
        state[name] = tensor
    return state


def convert(state: StateDict, class_name: str, config: Mapping[str, Any]) -> StateDict:
    """A file's tensors, by the plain names that they have in that class. One without a place there keeps its name.

    Each result comes from one tensor alone, so any of them may be on the meta device.
    """
    converter = CONVERTERS.get(class_name)
    if not (converter and any(re.search(converter.pattern, name) for name in state)):
        return by_plain_names(state.items())
    passed_through = {name: tensor for name, tensor in state.items() if name.startswith(_NOT_CONVERTED)}
    remaining = {name: tensor for name, tensor in state.items() if name not in passed_through}
    converted = converter.convert(remaining, config=config)
    # A converter either pops the tensors that it uses, or returns them or their views.
    used = {tensor.untyped_storage() for tensor in converted.values()}
    unused = {name: tensor for name, tensor in remaining.items() if tensor.untyped_storage() not in used}
    return by_plain_names([*unused.items(), *passed_through.items(), *converted.items()])


def _convert_clip(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    converted = {}
    for stored_name, tensor in state.items():
        name = _apply_rules(_FROM_OPEN_CLIP, plain_name(stored_name))
        if name == "text_projection":  # OpenCLIP multiplies by it from the right
            converted["text_projection.weight"] = tensor.T
        elif "in_proj_" in name:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                converted[name.replace("in_proj_", f"{letter}_proj.")] = part
        elif name == "text_projection.weight":  # OpenCLIP's wins, if a file has both
            converted.setdefault(name, tensor)
        else:
            converted[name] = tensor
    return converted


def _convert_unet(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    prefixed = {DENOISER_PREFIX + name: tensor for name, tensor in state.items()}
    return converters.convert_ldm_unet_checkpoint(prefixed, config)


def _convert_vae(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    # FLUX.2's original has its quant_conv inside the encoder, and its post_quant_conv inside the decoder.
    moved = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", name): tensor for name, tensor in state.items()}
    return converters.convert_ldm_vae_checkpoint(moved, config)


def _convert_wan_vae(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    # diffusers' converter does not know the 5B model's VAE, which nests its layers in blocks.
    nested = {}
    for name in list(state):
        match = re.fullmatch(r"(\w+)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(.*)\.(\w+)", name)
        if not match:
            continue
        coder, direction, block, number, layer, parameter = match.groups()
        if layer in _FROM_WAN_RESNET:
            layer = f"resnets.{number}.{_FROM_WAN_RESNET[layer]}"
        else:
            layer = f"{direction}sampler.{layer}"
        nested[f"{coder}.{direction}_blocks.{block}.{layer}.{parameter}"] = state.pop(name)
    return converters.convert_wan_vae_to_diffusers(state, config=config) | nested


def _convert_flux1(state: StateDict, config: Mapping[str, Any]) -> StateDict:
    for name in list(state):
        if name.endswith("_norm.weight"):  # as ComfyUI saves them
            state[name.removesuffix("weight") + "scale"] = state.pop(name)

    # The converter would split these at the published model's width, whatever the config's. It gets placeholders.
    fused = {
        name: tensor
        for name, tensor in state.items()
        if re.fullmatch(r"single_blocks\.\d+\.linear1\.(weight|bias)", name)
    }
    state |= dict.fromkeys(fused, torch.empty(FLUX1_FUSED_ROWS, device="meta"))
    converted = converters.convert_flux_transformer_checkpoint_to_diffusers(state)
    for name, tensor in fused.items():
        width = len(tensor) // 7
        parts = tensor.split([width, width, width, 4 * width])
        for layer, part in zip(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), parts, strict=True):
            converted[name.replace("_blocks", "_transformer_blocks").replace("linear1", layer)] = part
    return converted


class Converter(NamedTuple):
    pattern: str
    """A pattern that only names in the original layout match."""
    convert: Callable[..., StateDict]


# By the component's class. diffusers has no public way to call a converter alone.
CONVERTERS = {
    "AutoencoderKL": Converter(r"coder\.(down|up)\.", _convert_vae),
    "AutoencoderKLFlux2": Converter(r"coder\.(down|up)\.", _convert_vae),
    "AutoencoderKLQwenImage": Converter(r"\.downsamples\.", converters.convert_wan_vae_to_diffusers),
    "AutoencoderKLWan": Converter(r"\.downsamples\.", _convert_wan_vae),
    "CLIPTextModel": Converter(r"resblocks\.|text_projection$", _convert_clip),
    "CLIPTextModelWithProjection": Converter(r"resblocks\.|text_projection$", _convert_clip),
    "FluxTransformer2DModel": Converter(r"^double_blocks\.", _convert_flux1),
    "Flux2Transformer2DModel": Converter(
        r"^double_blocks\.", converters.convert_flux2_transformer_checkpoint_to_diffusers
    ),
    "SD3Transformer2DModel": Converter(r"^joint_blocks\.", converters.convert_sd3_transformer_checkpoint_to_diffusers),
    "UNet2DConditionModel": Converter(r"^input_blocks\.", _convert_unet),
    "WanTransformer3DModel": Converter(r"\.self_attn\.", converters.convert_wan_transformer_to_diffusers),
    "ZImageTransformer2DModel": Converter(
        r"^x_embedder\.|\.qkv\.", converters.convert_z_image_transformer_checkpoint_to_diffusers
    ),
}


# From diffusers' names to those of SD's and SDXL's single files, for which diffusers has no converter.


def is_sd2(unet_config: Mapping[str, Any]) -> bool:
    return bool(unet_config["use_linear_projection"])


def sd_layout(component: str, weights: StateDict, unet_config: Mapping[str, Any]) -> StateDict:
    """The weights of SD's VAE or text encoder, under their names in a single file."""
    if component == "vae":
        return vae_layout(weights)
    if is_sd2(unet_config):
        return open_clip_layout(weights, "cond_stage_model.model.")
    return clip_layout(weights, "cond_stage_model.transformer.")


def sdxl_layout(component: str, weights: StateDict, unet_config: Mapping[str, Any]) -> StateDict:
    """The weights of SDXL's VAE or one of its text encoders, under their names in a single file."""
    if component == "text_encoder":
        return clip_layout(weights, "conditioner.embedders.0.transformer.")
    if component == "text_encoder_2":
        return open_clip_layout(weights, "conditioner.embedders.1.model.")
    return vae_layout(weights)


def unet_layout(weights: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A UNet's weights under LDM's names. LDM numbers blocks in one run: each level's layers, then its resampler."""
    blocks_per_level = config["layers_per_block"] + 1

    def layer_name(match: re.Match[str]) -> str:
        direction, level, layer_list, layer = match.groups()
        block = int(level) * blocks_per_level + int(layer)
        position = 1 if layer_list == "attentions" else 0
        if direction == "down":
            return f"input_blocks.{block + 1}.{position}"  # block 0 is conv_in
        return f"output_blocks.{block}.{position}"

    def downsampler_name(match: re.Match[str]) -> str:
        level = int(match[1])
        return f"input_blocks.{(level + 1) * blocks_per_level}.0.op"

    def upsampler_name(match: re.Match[str]) -> str:
        level = int(match[1])
        position = 2 if "Attn" in config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * blocks_per_level - 1}.{position}"

    rules: RenamingRules = {
        r"(resnets\.\d+\.)(\w+)": lambda match: match[1] + _TO_LDM_RESNET[match[2]],
        r"^(down|up)_blocks\.(\d+)\.(resnets|attentions)\.(\d+)": layer_name,
        r"^down_blocks\.(\d+)\.downsamplers\.0\.conv": downsampler_name,
        r"^up_blocks\.(\d+)\.upsamplers\.0": upsampler_name,
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^time_embedding\.linear_1": "time_embed.0",
        r"^time_embedding\.linear_2": "time_embed.2",
        r"^add_embedding\.linear_1": "label_emb.0.0",
        r"^add_embedding\.linear_2": "label_emb.0.2",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
    }
    return _renamed(weights, rules, DENOISER_PREFIX)


def vae_layout(weights: StateDict) -> StateDict:
    """A VAE's weights under LDM's names, with its attention's linear layers as 1 x 1 convolutions."""
    up_blocks = [re.search(r"up_blocks\.(\d+)", name) for name in weights]
    last_up_block = max(int(match[1]) for match in up_blocks if match)
    rules: RenamingRules = {
        r"down_blocks": "down",
        r"up_blocks\.(\d+)": lambda match: f"up.{last_up_block - int(match[1])}",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"resnets": "block",
        r"samplers\.0": "sample",
        r"conv_shortcut": "nin_shortcut",
        r"conv_norm_out": "norm_out",
        r"group_norm": "norm",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
    }
    reshaped = {name: tensor[:, :, None, None] if tensor.ndim == 2 else tensor for name, tensor in weights.items()}
    return _renamed(reshaped, rules, "first_stage_model.")


def clip_layout(weights: StateDict, prefix: str) -> StateDict:
    """A CLIP text encoder's weights, each renamed to `<prefix>text_model.<name>`, as before transformers 5."""
    return _renamed(weights, {r"^text_model\.": ""}, f"{prefix}text_model.")


def open_clip_layout(weights: StateDict, prefix: str) -> StateDict:
    """A CLIP text encoder's weights under OpenCLIP's names, with q, k and v fused."""
    weights = dict(weights)
    for query in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(query.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[query.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T
    rules: RenamingRules = {
        r"^text_model\.": "",
        r"^embeddings\.position_embedding\.weight": "positional_embedding",
        r"^embeddings\.": "",
        r"^final_layer_norm": "ln_final",
        r"^encoder\.layers": "transformer.resblocks",
        r"layer_norm(\d)": r"ln_\1",
        r"self_attn": "attn",
        r"fc1": "c_fc",
        r"fc2": "c_proj",
    }
    return _renamed(weights, rules, prefix)


def _renamed(weights: Mapping[str, Any], rules: RenamingRules, prefix: str) -> dict[str, Any]:
    return {prefix + _apply_rules(rules, name): tensor for name, tensor in weights.items()}


def _apply_rules(rules: RenamingRules, name: str) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
