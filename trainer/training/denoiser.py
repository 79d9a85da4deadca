"""Which of the denoiser's weights are trained."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from trainer.config import Config
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.lora import Lora

Ranks = Mapping[str, int]
"""The adapted layers, each with its rank. Empty for full fine-tuning."""

_ADAPTER = "default"


def choose_adapters(config: Config, family: Family, initial: Lora) -> dict[str, int]:
    if config.method == "full":
        return {}
    lora, layers = config.lora, [name for name in family.layers if not _is_unused(family, name)]
    targets = lora.targets or (() if initial else family.lora_targets)
    chosen = [name for name in layers if name in initial or any(_ends_like(name, target) for target in targets)]
    for key, endings in (("targets", lora.targets or ()), ("ranks", lora.ranks)):
        for ending in endings:
            if not any(_ends_like(name, ending) for name in layers):
                raise UsageError(f"lora.{key}: `{ending}` does not name linear or convolutional layers of this model.")

    def rank_of(name: str) -> int:
        return next((rank for ending, rank in lora.ranks.items() if _ends_like(name, ending)), lora.rank)

    return {name: initial[name].rank if name in initial else rank_of(name) for name in chosen}


def make_trainable(denoiser: nn.Module, family: Family, config: Config, ranks: Ranks) -> Any:
    for name, parameter in denoiser.named_parameters():
        parameter.requires_grad_(config.method == "full" and not _is_unused(family, name))
    if config.method == "lora":
        _add_lora(denoiser, config, ranks)
    return denoiser.train()


@torch.no_grad()
def start_from(denoiser: nn.Module, initial: Lora, scale: float) -> None:
    for name, layer in denoiser.named_modules():
        if isinstance(layer, LoraLayer) and name in initial:
            layer.lora_A[_ADAPTER].weight.copy_(initial[name].down)
            layer.lora_B[_ADAPTER].weight.copy_(initial[name].up / scale)


def trainable_parameters(family: Family, denoiser: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that checkpoints and diffusers' LoRA files use."""
    return {
        f"{family.denoiser}.{name}".replace(f".{_ADAPTER}.", "."): parameter
        for name, parameter in denoiser.named_parameters()
        if parameter.requires_grad
    }


def _ends_like(name: str, ending: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{ending}")


def _is_unused(family: Family, name: str) -> bool:
    return f"{name}.".startswith(tuple(f"{layer}." for layer in family.unused_layers))


def _add_lora(denoiser: nn.Module, config: Config, ranks: Ranks) -> None:
    lora = config.lora
    unusual = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != lora.rank}
    adapter = peft.LoraConfig(
        target_modules="|".join(map(re.escape, ranks)),  # in a list, `proj_out` would also name every block's
        r=lora.rank,
        lora_alpha=lora.rank * lora.scale,
        rank_pattern=unusual,
        alpha_pattern={name: rank * lora.scale for name, rank in unusual.items()},
    )
    # Drawn on the CPU from the seed alone, so that every rank and every kind of device starts alike.
    with torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(adapter, denoiser, _ADAPTER)
        torch.default_generator.manual_seed(config.seed % 2**63)
        for layer in (layer for layer in denoiser.modules() if isinstance(layer, LoraLayer)):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters(_ADAPTER, True)  # again, as peft has rounded them to the base's precision
            layer.cast_input_dtype_enabled = False  # peft would cast inputs up to fp32, for autocast to cast them back
