"""The names that SD's and SDXL's weights have in a single file. diffusers converts only in the other direction."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.families.loading.single_file import DENOISER_PREFIX

Rules = dict[str, str | Callable[[re.Match[str]], str]]

_IN_A_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def is_sd2(unet: dict[str, Any]) -> bool:
    return bool(unet["use_linear_projection"])


def sd_layout(component: str, weights: dict[str, Tensor], unet: dict[str, Any]) -> dict[str, Tensor]:
    if component == "vae":
        return vae_layout(weights)
    if is_sd2(unet):
        return open_clip_layout(weights, "cond_stage_model.model.")
    return clip_layout(weights, "cond_stage_model.transformer.")


def sdxl_layout(component: str, weights: dict[str, Tensor], unet: dict[str, Any]) -> dict[str, Tensor]:
    if component == "text_encoder":
        return clip_layout(weights, "conditioner.embedders.0.transformer.")
    if component == "text_encoder_2":
        return open_clip_layout(weights, "conditioner.embedders.1.model.")
    return sd_layout(component, weights, unet)


def unet_layout(weights: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """The UNet's original names. LDM numbers its blocks consecutively: a resolution's layers, then its resampler."""
    stages = config["layers_per_block"] + 1

    def stage(match: re.Match[str]) -> str:
        side, first = ("input", 1) if match[1] == "down" else ("output", 0)
        return f"{side}_blocks.{first + int(match[2]) * stages + int(match[4])}.{int(match[3] == 'attentions')}"

    def upsampler(match: re.Match[str]) -> str:
        has_attention = "Attn" in config["up_block_types"][int(match[1])]
        return f"output_blocks.{(int(match[1]) + 1) * stages - 1}.{1 + has_attention}"

    rules: Rules = {
        r"(resnets\.\d+\.)(\w+)": lambda match: match[1] + _IN_A_RESNET[match[2]],
        r"^(down|up)_blocks\.(\d+)\.(resnets|attentions)\.(\d+)": stage,
        r"^down_blocks\.(\d+)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{(int(m[1]) + 1) * stages}.0.op",
        r"^up_blocks\.(\d+)\.upsamplers\.0": upsampler,
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
    }
    return _renamed(weights, rules, DENOISER_PREFIX)


def vae_layout(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    top = max(int(match[1]) for name in weights if (match := re.search(r"up_blocks\.(\d+)", name)))
    rules: Rules = {
        r"down_blocks": "down",
        r"up_blocks\.(\d+)": lambda match: f"up.{top - int(match[1])}",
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
    as_convolutions = {name: t[:, :, None, None] if t.ndim == 2 else t for name, t in weights.items()}
    return _renamed(as_convolutions, rules, "first_stage_model.")


def clip_layout(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return _renamed(weights, {r"^text_model\.": ""}, f"{prefix}text_model.")


def open_clip_layout(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    weights = dict(weights)
    for query in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(query.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[query.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T
    rules: Rules = {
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


def _renamed(weights: dict[str, Tensor], rules: Rules, prefix: str) -> dict[str, Tensor]:
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return {prefix + name: tensor for name, tensor in weights.items()}
