"""A pipeline's components with a ControlNet among them: an existing one, or a new one made from the denoiser."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch

from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.families.loading.architecture import build_on_meta_device
from trainer.families.loading.components import Components
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.repository import is_single_file

CONTROLNET = "controlnet"

_KEY = "controlnet.init_from"
_CONDITION_ENCODER = re.compile(r"controlnet_cond_embedding\.(conv_in|blocks)")  # the only new layers that are not zero


class ControlNetKind(NamedTuple):
    model_class: str
    pipeline_class: str
    shared_settings: tuple[str, ...]
    """The keys in which a ControlNet's config must equal its denoiser's."""
    new_settings: Callable[[Components, Config], dict[str, Any]]
    """The config of a new ControlNet for the denoiser."""


class ControlledComponents(Components):
    def __init__(self, files: ModelFiles, config: Config, family: str, denoiser: str, kind: ControlNetKind) -> None:
        super().__init__(files, config.model, family, denoiser)
        self.kind, self._run, self._path = kind, config, config.controlnet.init_from
        if self._path:
            if is_single_file(self._path):
                raise UsageError(f"{_KEY}: {self._path} has no config. Name a hub id, or a folder with a config.json.")
            files.add(CONTROLNET, kind.model_class, self._path, _KEY)
            self._check_fits()

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        return self._new(dtype) if self._is_new(component) else super().load(component, dtype)

    def on_meta_device(self, component: str) -> Any:
        if not self._is_new(component):
            return super().on_meta_device(component)
        return build_on_meta_device(getattr(diffusers, self.kind.model_class), self.settings(CONTROLNET))

    def _is_new(self, component: str) -> bool:
        return component == CONTROLNET and not self._path

    def _pipeline_class_for(self, parts: dict[str, Any]) -> str:
        return self.kind.pipeline_class if CONTROLNET in parts else self.pipeline_class

    def _read_settings(self, component: str) -> dict[str, Any]:
        if self._is_new(component):
            return self.kind.new_settings(self, self._run)
        return super()._read_settings(component)

    def _new(self, dtype: torch.dtype | None) -> Any:
        """As `from_unet` and `from_transformer` make it, but from the seed alone, and with the copies only mapped."""
        model, copied = self.on_meta_device(CONTROLNET), self.load(self.denoiser, dtype).state_dict()
        state = {
            name: copied[name] if name in copied else torch.zeros(tensor.shape, dtype=dtype)
            for name, tensor in model.state_dict().items()
        }
        model.requires_grad_(False).load_state_dict(state, assign=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._run.seed % 2**63)
            for name, layer in model.named_modules():
                if _CONDITION_ENCODER.match(name) and isinstance(layer, torch.nn.Conv2d):
                    layer.reset_parameters()
        return model.eval()

    def _check_fits(self) -> None:
        own, where = self.settings(CONTROLNET), f"{_KEY}: {self._path}"
        if own.get("_class_name") != self.kind.model_class:
            raise UsageError(
                f"{where} is a {own.get('_class_name')}, and {self.family} takes a {self.kind.model_class}."
            )
        for key in self.kind.shared_settings:
            if own[key] != (wanted := self.denoiser_settings[key]):
                raise UsageError(
                    f"{where} has {key} {own[key]}, and the {self.denoiser} has {wanted}. It is another model's."
                )
        if own.get("num_mode") or own.get("conditioning_channels", 3) != 3:
            raise UsageError(f"{where} takes a mode or further channels beside an RGB image, which is not supported.")
