"""Gradient checkpointing of some or all of a denoiser's blocks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def is_among(number: int, share: float) -> bool:
    """Whether item `number` is picked, when that share of a sequence is picked at even intervals."""
    return int((number + 1) * share) > int(number * share)


def enable_activation_checkpointing(networks: Sequence[Any], share: float) -> None:
    """Checkpoint a share of diffusers' blocks, numbered in the order in which the first forward pass calls them."""
    numbers: dict[nn.Module, int] = {}

    def run(block: nn.Module, *inputs: object) -> object:
        if is_among(numbers.setdefault(block, len(numbers)), share):
            # Saving the RNG state takes time, and a CUDA graph cannot capture it.
            return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=has_dropout)
        return block(*inputs)

    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for network in networks for layer in network.modules())
    for network in networks if share else ():
        network.enable_gradient_checkpointing(run)
