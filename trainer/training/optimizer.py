"""The optimizer, its learning rate, and its state by parameter name."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from trainer.config.schema import OptimizerConfig

STATE_BYTES_PER_PARAMETER = 12  # the gradient and Adam's two moments, in fp32


def create_optimizer(parameters: Iterable[nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        parameters, lr=config.lr, betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True
    )


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. Neither the first step nor the last is wasted on a rate of zero."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * factor[config.schedule]


def optimizer_state(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            yield f"{name}/{key}", value


def restore_optimizer_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], state: Iterable[tuple[str, Tensor]]
) -> None:
    for full_name, value in state:
        name, key = full_name.split("/")
        parameter = parameters[name]
        # The fused kernel walks raw memory, so a moment must have its parameter's strides, channels-last included.
        like = parameter if value.shape == parameter.shape else value
        optimizer.state[parameter][key] = torch.empty_like(like, device=parameter.device).copy_(value)
