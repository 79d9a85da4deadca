"""The optimizer and its learning rate."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from trainer.config.schema import OptimizerConfig

STATE_BYTES_PER_PARAMETER = 8  # Adam's two moments, in fp32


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
