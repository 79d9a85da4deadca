"""Gradient checkpointing of some or all of a denoiser's blocks."""

from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def is_among(number: int, share: float) -> bool:
    """Picks that share of a row of things, evenly spread."""
    return int((number + 1) * share) > int(number * share)


def enable_activation_checkpointing(denoiser: Any, share: float) -> None:
    """diffusers says what a block is. They are numbered as the first pass meets them."""
    numbers: dict[nn.Module, int] = {}

    def run(block: nn.Module, *inputs: object) -> object:
        if is_among(numbers.setdefault(block, len(numbers)), share):
            # Keeping the generator's state takes time, and a CUDA graph cannot capture it.
            return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=has_dropout)
        return block(*inputs)

    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in denoiser.modules())
    if share:
        denoiser.enable_gradient_checkpointing(run)
