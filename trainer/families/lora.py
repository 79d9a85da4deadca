"""A LoRA apart from any file, and the ways in which files name its matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


class Adapter(NamedTuple):
    """Adds `up @ down` to a layer's weight.

    Alpha is multiplied into `up`. Loaders disagree on where a file keeps it, and all take it to equal the rank when
    they miss it, which is then right.
    """

    down: Tensor
    up: Tensor

    @property
    def rank(self) -> int:
        return len(self.down)

    def times(self, columns: Tensor) -> Tensor:
        return self.up.flatten(1).float() @ (self.down.flatten(1).float() @ columns)

    def added_to(self, weight: Tensor) -> Tensor:
        return weight.float() + (self.up.flatten(1).float() @ self.down.flatten(1).float()).view(weight.shape)


Lora = dict[str, Adapter]
"""By the layer's name in diffusers."""


def peft_layout(lora: Lora, prefix: str) -> dict[str, Tensor]:
    return {prefix + layer + end: matrix for layer in lora for end, matrix in zip((DOWN, UP), lora[layer], strict=True)}


def kohya_layout(lora: Lora) -> dict[str, Tensor]:
    # Among unequal alphas, diffusers gives every attention layer the commonest. Without any, all loaders are right.
    tensors, has_one_rank = {}, len({adapter.rank for adapter in lora.values()}) == 1
    for layer, adapter in lora.items():
        tensors[f"{kohya_name(layer)}.lora_down.weight"] = adapter.down
        tensors[f"{kohya_name(layer)}.lora_up.weight"] = adapter.up
        if has_one_rank:
            tensors[f"{kohya_name(layer)}.alpha"] = torch.tensor(float(adapter.rank))
    return tensors


def kohya_name(layer: str) -> str:
    return f"lora_unet_{layer.replace('.', '_')}"


def fuse(parts: Sequence[Adapter | None]) -> Adapter:
    """The adapter of a layer that stacks equally large ones, such as q, k and v. Exact, as the ranks add up."""
    present = [part for part in parts if part]
    ups = [part.up if part else present[0].up[:, :0] for part in parts]
    return Adapter(torch.cat([part.down for part in present]), torch.block_diag(*ups))
