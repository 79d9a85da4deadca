"""A LoRA's linear layers in fewer and larger matmuls. peft still holds the weights, under its own names."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from trainer.methods.lora.adapters import ADAPTER

_OF_ONE_INPUT = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"), ("q_proj", "k_proj", "v_proj"))


def fuse_projections(model: nn.Module, dtype: torch.dtype, *, stacks: bool = False) -> None:
    """Fuse the LoRA matmuls of layers that share an input. Not for ZeRO-3, which gathers weights module by module.

    With `stacks`, their frozen weights are joined too, so those must be whole and must stay where they are.
    """
    for parent in model.modules():
        layers = {name: child for name, child in parent.named_children() if _is_plain_lora(child)}
        if getattr(parent, "is_cross_attention", False):
            shared = [[layers.pop(name) for name in ("to_k", "to_v") if name in layers]]
        else:
            shared = [[layers.pop(name) for name in names if name in layers] for names in _OF_ONE_INPUT]
        for group in (*shared, *([layer] for layer in layers.values())):
            fused = (_Stacked if stacks and _can_stack(group) else _SharedInput)(group, dtype)
            for position, layer in enumerate(group):
                layer.__class__ = FusedLinear
                vars(layer).update(fused=fused, position=position)


class FusedLinear(lora.Linear):
    fused: "_SharedInput"
    position: int

    def forward(self, inputs: Tensor) -> Tensor:
        return self.fused.output(self.position, inputs).view(*inputs.shape[:-1], -1)


class _SharedInput:
    """Layers that read one input in turn. The first casts it and projects it down for them all."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._layers, self._dtype = layers, dtype
        self._shared: tuple[Tensor, Tensor, Sequence[Tensor]] | None = None

    def output(self, position: int, inputs: Tensor) -> Tensor:
        """One layer's output, as rows."""
        if position and self._shared is not None and self._shared[0] is inputs:
            _, rows, parts = self._shared
        else:
            parts = self._project(rows := inputs.to(self._dtype).flatten(0, -2))
        if len(self._layers) > 1:
            self._shared = (inputs, rows, parts) if position < len(self._layers) - 1 else None
        return self._finish(self._layers[position], rows, parts[position])

    def _project(self, rows: Tensor) -> Sequence[Tensor]:
        """Each layer's part of the work that they share."""
        downs = [layer.lora_A[ADAPTER].weight for layer in self._layers]
        if len(downs) == 1:
            return [nn.functional.linear(rows, downs[0])]
        return nn.functional.linear(rows, torch.cat(downs)).split([len(down) for down in downs], dim=1)

    def _finish(self, layer: Any, rows: Tensor, part: Tensor) -> Tensor:
        up = layer.lora_B[ADAPTER].weight.to(part.dtype)
        add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else Tensor.addmm  # others may return a view
        return add(layer.base_layer(rows), part, up.t(), alpha=layer.scaling[ADAPTER])


class _Stacked(_SharedInput):
    """Layers of one shape, which take three matmuls between them: the frozen one, down and up."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__(layers, dtype)
        self._weight = _join([layer.base_layer.weight for layer in layers])
        self._bias = None if layers[0].base_layer.bias is None else _join([layer.base_layer.bias for layer in layers])

    def _project(self, rows: Tensor) -> Sequence[Tensor]:
        def by_layer(weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return nn.functional.linear(rows, weight, bias).unflatten(1, (len(self._layers), -1)).transpose(0, 1)

        down = by_layer(torch.cat([layer.lora_A[ADAPTER].weight for layer in self._layers]))
        # Unlike `stack`, this gives each weight a contiguous gradient, which autograd then need not copy.
        up = torch.cat([layer.lora_B[ADAPTER].weight for layer in self._layers]).unflatten(0, (len(down), -1))
        frozen, scale = by_layer(self._weight, self._bias), self._layers[0].scaling[ADAPTER]
        return frozen.add(down @ up.to(down.dtype).mT, alpha=scale).contiguous().unbind()

    def _finish(self, layer: Any, rows: Tensor, part: Tensor) -> Tensor:
        return part


def _join(parameters: Sequence[nn.Parameter]) -> nn.Parameter:
    """Frozen parameters as one, of which they become views. The compiler takes a parameter's shape as fixed."""
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, joined.chunk(len(parameters)), strict=True):
        parameter.data = view
    return nn.Parameter(joined, requires_grad=False)


def _can_stack(layers: Sequence[Any]) -> bool:
    kinds = {(layer.weight.shape, layer.bias is None, layer.r[ADAPTER], layer.scaling[ADAPTER]) for layer in layers}
    return len(layers) > len(kinds) == 1 and all(type(layer.base_layer) is nn.Linear for layer in layers)


def _is_plain_lora(layer: Any) -> bool:
    is_lora = type(layer) is lora.Linear and not layer.use_dora[ADAPTER]
    return is_lora and not isinstance(layer.lora_dropout[ADAPTER], nn.Dropout)
