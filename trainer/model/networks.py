"""The networks that a step runs, and which of their weights it trains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.base.devices import CPU
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import Inputs
from trainer.families.lora import Adapter, stored_name
from trainer.methods.lora.adapters import ADAPTER, AdapterRanks, add_adapters, start_from
from trainer.methods.lora.training_adapter import TrainingAdapter


class Networks(nn.Module):
    """The denoiser, with any ControlNet and trained text encoders. A strategy sees one model and one forward pass."""

    def __init__(
        self, family: Family, config: Config, adapter_ranks: AdapterRanks, build: Callable[[str], Any]
    ) -> None:
        """`build` gives a component, with or without its weights."""
        super().__init__()
        self._family, by_component = family, {name: dict[str, int]() for name in family.networks}
        for layer, rank in adapter_ranks.items():
            component, name = family.lora.locate(layer)
            by_component.setdefault(component, {})[name] = rank
        for component, own_ranks in by_component.items():
            self.add_module(component, model := build(component).train(component == family.networks[0]))
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(config.method != "lora" and model.training and not family.is_unused(name))
            if own_ranks:
                add_adapters(model, config, own_ranks)
        self.training_adapter = TrainingAdapter({}, CPU, torch.float32)
        self._dropout = [
            layer for layer in self.modules() if isinstance(layer, nn.Dropout) and layer.training and layer.p
        ]

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def predict(self, noisy: Mapping[str, Tensor], timesteps: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        """One forward pass: the denoiser's estimate of the target of each noisy latent, by the latent's name."""
        name = self._family.latent.name
        return {name: self._family.predict(self.models, noisy[name], timesteps, inputs)}

    @property
    def denoiser(self) -> Any:
        return self.get_submodule(self._family.denoiser)

    @property
    def backbones(self) -> list[Any]:
        """The networks that work on latents: the denoiser, and before it any ControlNet."""
        return [self.get_submodule(name) for name in self._family.networks]

    @property
    def blocks(self) -> list[nn.Module]:
        """The units of sharding, inner ones first."""
        return [block for network in reversed(self.backbones) for block in self._family.blocks(network)]

    @property
    def models(self) -> dict[str, nn.Module]:
        return dict(self.named_children())

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        return {name: model for name, model in self.named_children() if name not in self._family.networks}

    @property
    def has_dropout(self) -> bool:
        return bool(self._dropout)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        for layer in self._dropout:
            layer.eval()
        try:
            yield
        finally:
            for layer in self._dropout:
                layer.train()

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The trained parameters, by the names that checkpoints use."""
        return {stored_name(name, ADAPTER): p for name, p in self.named_parameters() if p.requires_grad}

    def start_from(self, initial: Mapping[str, Adapter], scale: float) -> None:
        for layer, adapter in initial.items():
            if not self._family.is_unused(layer):
                start_from(self.get_submodule(".".join(self._family.lora.locate(layer))), adapter, scale)
