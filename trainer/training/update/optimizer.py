"""The optimizer and its learning rate."""

import math
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import torch
from torch import nn

from trainer.base.extras import import_extra
from trainer.config.schema import OptimizerConfig
from trainer.families.lora import UP, is_text_layer
from trainer.model.stochastic_rounding import RoundingAdamW

_LIBRARIES = {"adamw8bit": "bitsandbytes", "prodigy": "prodigyopt", "schedulefree": "schedulefree"}
# What optimizers keep in their parameter groups, beside the settings.
_RUNNING_VALUES = ("k", "d", "d_max", "d_numerator", "weight_sum", "lr_max", "roundings")


def import_library(config: OptimizerConfig) -> Any:
    name = _LIBRARIES.get(config.name)
    return name and import_extra(name, "optimizers", f"optimizer.name {config.name}")


def create_optimizer(
    parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, seed: int
) -> torch.optim.Optimizer:
    """Create the optimizer. Each group has an `lr_scale`, by which the engine multiplies the step's rate."""
    by_scale: dict[float, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        scale = config.text_encoder_lr / config.lr if config.text_encoder_lr and is_text_layer(name) else 1.0
        by_scale.setdefault(scale * (config.lora_plus if name.endswith(UP) else 1.0), []).append(parameter)
    groups = [{"params": members, "lr_scale": scale} for scale, members in by_scale.items()]
    adam: dict[str, Any] = config.model_dump(include={"lr", "betas", "eps", "weight_decay"})
    library = import_library(config)
    optimizer: Any
    match config.name:
        case "adamw" if any(parameter.dtype == torch.bfloat16 for parameter in parameters.values()):
            optimizer = RoundingAdamW(groups, seed, **adam)
        case "adamw":
            optimizer = torch.optim.AdamW(groups, **adam, fused=True)
        case "adamw8bit":
            for parameter in parameters.values():  # its kernels walk raw memory, and know no channels-last
                parameter.data = parameter.data.contiguous()
            optimizer = library.optim.AdamW8bit(groups, **adam)
        case "adafactor":
            from transformers.optimization import Adafactor

            # At the rate that is given. Scaled by the weights' size, as in torch's, a LoRA would hardly leave zero.
            optimizer = Adafactor(
                groups, config.lr, weight_decay=config.weight_decay, scale_parameter=False, relative_step=False
            )
        case "prodigy":
            with redirect_stdout(StringIO()):  # with the two switches that its authors advise for diffusion
                optimizer = library.Prodigy(
                    groups, **adam, d_coef=config.d_coef, use_bias_correction=True, safeguard_warmup=True
                )
        case "schedulefree":
            optimizer = library.AdamWScheduleFree(groups, **adam)
            optimizer.train()
    return optimizer


def running_values(optimizer: torch.optim.Optimizer) -> list[dict[str, int | float]]:
    return [{key: group[key] for key in _RUNNING_VALUES if key in group} for group in optimizer.param_groups]


def restore_running_values(optimizer: torch.optim.Optimizer, values: list[dict[str, int | float]]) -> None:
    for number, group in enumerate(optimizer.param_groups if values else ()):
        group.update(values[min(number, len(values) - 1)])  # optimizer.lora_plus may have added a group since


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The learning rate of a step, counted from 1. Neither the first step nor the last is wasted on a rate of zero."""
    step -= config.schedule_start
    steps -= config.schedule_start
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    decaying = steps - config.warmup_steps
    progress = (step - 1 - config.warmup_steps) * (config.restarts + 1) % decaying / decaying
    factor = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.min_lr + (config.lr - config.min_lr) * factor[config.schedule]
