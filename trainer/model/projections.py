"""A LoRA's linear layers in fewer and larger matmuls. peft still holds the weights, under its own names."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from trainer.model.adapters import ADAPTER

_OF_ONE_INPUT = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"), ("q_proj", "k_proj", "v_proj"))


def fuse_projections(model: nn.Module, dtype: torch.dtype) -> None:
    """Fuse the LoRA matmuls of layers that share an input. Not for ZeRO-3, which gathers weights module by module."""
    for parent in model.modules():
        layers = {name: child for name, child in parent.named_children() if _is_plain_lora(child)}
        if getattr(parent, "is_cross_attention", False):
            shared = [[layers.pop(name) for name in ("to_k", "to_v") if name in layers]]
        else:
            shared = [[layers.pop(name) for name in names if name in layers] for names in _OF_ONE_INPUT]
        for group in (*shared, *([layer] for layer in layers.values())):
            shared_input = _SharedInput(group, dtype)
            for position, layer in enumerate(group):
                layer.__class__ = FusedLinear
                vars(layer).update(shared_input=shared_input, position=position)


class FusedLinear(lora.Linear):
    shared_input: "_SharedInput"
    position: int

    def forward(self, inputs: Tensor) -> Tensor:
        rows, down = self.shared_input.project(self.position, inputs)
        up = self.lora_B[ADAPTER].weight.to(down.dtype)
        add = Tensor.addmm_ if type(self.base_layer) is nn.Linear else Tensor.addmm  # others may return a view
        return add(self.base_layer(rows), down, up.t(), alpha=self.scaling[ADAPTER]).view(*inputs.shape[:-1], -1)


class _SharedInput:
    """Layers that read one input in turn. The first casts it and projects it down for them all."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._downs, self._dtype = [layer.lora_A[ADAPTER] for layer in layers], dtype
        self._shared: tuple[Tensor, Tensor, Sequence[Tensor]] | None = None

    def project(self, position: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The input as rows in the run's precision, and one layer's projection of those."""
        if position and self._shared is not None and self._shared[0] is inputs:
            _, rows, parts = self._shared
        else:
            rows, weights = inputs.to(self._dtype).flatten(0, -2), [down.weight for down in self._downs]
            if len(weights) == 1:
                return rows, nn.functional.linear(rows, weights[0])
            parts = nn.functional.linear(rows, torch.cat(weights)).split([len(weight) for weight in weights], dim=1)
        self._shared = (inputs, rows, parts) if position < len(self._downs) - 1 else None
        return rows, parts[position]


def _is_plain_lora(layer: Any) -> bool:
    is_lora = type(layer) is lora.Linear and not layer.use_dora[ADAPTER]
    return is_lora and not isinstance(layer.lora_dropout[ADAPTER], nn.Dropout)
