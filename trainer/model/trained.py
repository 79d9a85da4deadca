"""What training has changed about a model."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import Tensors
from trainer.families.lora import AnyAdapter, Dora, Lora


@dataclass(frozen=True)
class Trained:
    step: int | None = None
    lora: Lora = field(default_factory=dict)
    weights: Callable[[], Iterable[tuple[str, Tensor]]] = tuple
    """Reads the weights of a full fine-tune, or a ControlNet, by their names in that network."""
    strength: float = 1
    """The factor that `at_strength` has applied to the change."""
    config: Config | None = None
    """The config of the run that trained it, if it comes from a checkpoint."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What its file says about it, if it comes from a snapshot."""

    def at_strength(self, strength: float, family: Family) -> "Trained":
        """With that many times the change from the base model. A ControlNet's residuals are scaled as it samples."""
        if strength == 1:
            return self
        load = cache(family.components.load)

        def scaled(layer: str, adapter: AnyAdapter) -> AnyAdapter:
            if not isinstance(adapter, Dora):
                return adapter.scaled(strength)
            component, name = family.lora.locate(layer)
            return adapter.scaled(strength, load(component).get_submodule(name).weight)

        def blended() -> Iterator[tuple[str, Tensor]]:
            base = load(family.denoiser).state_dict()
            return ((name, base[name].float().lerp(tensor, strength)) for name, tensor in self.replacements(base))

        lora = {layer: scaled(layer, adapter) for layer, adapter in self.lora.items()}
        weights = self.weights if lora or len(family.networks) > 1 else blended
        return replace(self, lora=lora, weights=weights, strength=strength)

    def replacements(self, base: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights():
            if name not in base or base[name].shape != tensor.shape:
                raise UsageError(f"The checkpoint's {name} does not fit the model at model.path.")
            yield name, tensor

    def adapters_of(self, family: Family, component: str) -> Lora:
        """One component's adapters, by their layers' names in that component."""
        places = {family.lora.locate(layer): adapter for layer, adapter in self.lora.items()}
        return {name: adapter for (owner, name), adapter in places.items() if owner == component}

    def full_state(
        self, family: Family, component: str, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[str, Tensor]]:
        """A component's full state dict, one tensor at a time. The LoRA is merged in, and rounded for `dtype`."""
        untouched, adapters = family.components.load(component).state_dict(), self.adapters_of(family, component)
        for name, tensor in self.replacements(untouched) if component == family.networks[0] else ():
            del untouched[name]
            yield name, tensor
        for name, tensor in untouched.items():
            layer = name.removesuffix(".weight")
            yield name, round_merged(adapters[layer].added_to(tensor), dtype, layer) if layer in adapters else tensor

    def merged_into(self, model: Any, family: Family, component: str, dtype: torch.dtype | None = None) -> Any:
        """Merge the LoRA into a loaded component. `dtype` is what it will be stored in, by default its own."""
        for layer, adapter in self.adapters_of(family, component).items():
            weight = model.get_submodule(layer).weight
            weight.data = round_merged(adapter.added_to(weight.cpu()), dtype or weight.dtype, layer).to(weight)
        return model


def round_merged(merged: Tensor, dtype: torch.dtype, layer: str) -> Tensor:
    """Round a weight with a LoRA merged in to one of its two neighbours in `dtype`, without bias.

    The base weights are often exact in 16 bits, so rounding to the nearest would drop every part of the update that is
    below half a step. The random numbers are seeded by the layer's name, so that a merge can be repeated exactly.
    """
    nearest = merged.to(dtype)
    if dtype == merged.dtype:
        return nearest
    remainder = merged - nearest.float()
    farther = torch.nextafter(nearest, torch.where(remainder > 0, torch.inf, -torch.inf).to(dtype))
    chance = remainder / (farther.float() - nearest.float())
    generator = torch.Generator().manual_seed(zlib.crc32(layer.encode()))
    return torch.where(torch.rand(merged.shape, generator=generator) < chance, farther, nearest)
