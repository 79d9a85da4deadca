"""Which of the denoiser's weights are trained."""

from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from trainer.config import Config
from trainer.errors import UsageError
from trainer.families import Family

_ADAPTER = "default"


def make_trainable(denoiser: nn.Module, family: Family, config: Config) -> Any:
    denoiser.requires_grad_(config.method == "full")
    if config.method == "lora":
        _add_lora(denoiser, config, list(config.lora.targets or family.lora_targets))
    return denoiser.train()


def trainable_parameters(family: Family, denoiser: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that checkpoints and diffusers' LoRA files use."""
    return {
        f"{family.denoiser}.{name}".replace(f".{_ADAPTER}.", "."): parameter
        for name, parameter in denoiser.named_parameters()
        if parameter.requires_grad
    }


def _add_lora(denoiser: nn.Module, config: Config, targets: list[str]) -> None:
    layers = dict(denoiser.named_modules())
    for target in targets:
        matches = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
        if not matches or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in matches):
            raise UsageError(f"lora.targets: `{target}` does not name linear or convolutional layers of this model.")
    lora = config.lora
    adapter = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=targets)
    # Drawn on the CPU from the seed alone, so that every rank and every kind of device starts alike.
    with torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(adapter, denoiser, _ADAPTER)
        torch.default_generator.manual_seed(config.seed % 2**63)
        for layer in (layer for layer in denoiser.modules() if isinstance(layer, LoraLayer)):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters(_ADAPTER, True)  # again, as peft has rounded them to the base's precision
            layer.cast_input_dtype_enabled = False  # peft would cast inputs up to fp32, for autocast to cast them back
