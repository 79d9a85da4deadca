"""A run's networks without weights, for counting and tracing."""

from typing import Any

import torch
from torch import nn

from trainer.config import Config
from trainer.families import Family
from trainer.methods.lora.adapters import AdapterRanks
from trainer.model.networks import Networks


def build_meta_model(config: Config, family: Family, adapter_ranks: AdapterRanks) -> Networks:
    """The networks on the meta device. Identical blocks share one module, since adapting each would be slow."""
    denoiser, first_of_kind = family.components.on_meta_device(family.denoiser), dict[object, nn.Module]()
    blocks, dropped = set(family.repeated_blocks(denoiser)), set[str]()
    for place, block in [(place, block) for place, block in denoiser.named_modules() if block in blocks]:
        shapes = {f"{place}.{name}": parameter.shape for name, parameter in block.named_parameters()}
        layers = [name.rpartition(".")[0] for name in shapes]
        kind = (*shapes.values(), *map(adapter_ranks.get, layers), *map(family.is_unused, shapes))
        if (first := first_of_kind.setdefault(kind, block)) is not block:
            denoiser.set_submodule(place, first)
            dropped.update(layers)

    def build(component: str) -> Any:
        return denoiser if component == family.denoiser else family.components.on_meta_device(component)

    kept = {name: rank for name, rank in adapter_ranks.items() if name not in dropped}
    with torch.device("meta"):
        return Networks(family, config, kept, build)


def count_weights(model: nn.Module, *, trained_only: bool = False) -> int:
    """The number of weights. A shared module counts once for each place where it is used."""
    parameters = (parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad or not trained_only)
