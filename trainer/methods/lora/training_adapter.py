"""A frozen LoRA that undoes a model's distillation while it trains, so that the trained weights need not.

It runs beside its layers, and is never merged into them. No strategy sees its weights, no checkpoint or export holds
them, and turning it off is exact in any precision.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.lora import Adapter


class TrainingAdapter:
    def __init__(self, lora: Mapping[str, Adapter], device: torch.device, dtype: torch.dtype) -> None:
        self.is_active = True
        # As parameters, whose shapes the compiler takes as fixed.
        self._lora = {
            layer: Adapter(*(nn.Parameter(matrix.to(device, dtype), requires_grad=False) for matrix in adapter))
            for layer, adapter in lora.items()
        }

    def attach(self, denoiser: nn.Module) -> None:
        """Hook into the layers, once nothing will replace them any more."""
        for name, adapter in self._lora.items():
            layer = denoiser.get_submodule(name)
            layer.register_forward_hook(_Branch(self, adapter, getattr(layer, "base_layer", layer)))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self.is_active = False
        try:
            yield
        finally:
            self.is_active = True


class _Branch:
    """A forward hook that adds one adapter's output to its layer's."""

    def __init__(self, owner: TrainingAdapter, adapter: Adapter, layer: Any) -> None:
        self._owner, (self._down, self._up) = owner, adapter
        self._project_down: Callable[..., Tensor] = nn.functional.linear
        self._project_up: Callable[..., Tensor] = nn.functional.linear
        if isinstance(layer, nn.Conv2d):
            self._project_down = partial(nn.functional.conv2d, stride=layer.stride, padding=layer.padding)
            self._project_up = nn.functional.conv2d

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self._owner.is_active:
            return output
        return output + self._project_up(self._project_down(inputs[0].to(self._down.dtype), self._down), self._up)
