"""The families with a ControlNet (Zhang et al. 2023) beside their frozen denoiser, and how a ControlNet is loaded."""

import inspect
import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import diffusers
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.families.base import DenoiserBatch, Family, SampleRequest
from trainer.families.inputs.latents import Condition, PixelCondition
from trainer.families.loading.components import Components
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.repository import is_single_file
from trainer.families.loading.weights import build_on_meta_device
from trainer.families.models.flux1 import Flux1
from trainer.families.models.sd import SD, SDXL
from trainer.families.tokens import pack, unpack

CONTROLNET = "controlnet"
"""A ControlNet's name among a pipeline's components."""

_INIT_KEY = "controlnet.init_from"
_CONDITION_CHANNELS = (16, 32, 96, 256)  # one for the pixels, and one for each time that the VAE halves them
_CONDITION_ENCODER = re.compile(r"controlnet_cond_embedding\.(conv_in|blocks)")  # the only new layers that are not zero
_FLUX1_BLOCK = re.compile(r"(controlnet|controlnet_single|transformer|single_transformer)_blocks\.(\d+)\.(.*)")


class ControlNetKind(NamedTuple):
    """The classes and configs of one family's ControlNets."""

    model_class: str
    pipeline_class: str
    shared_settings: tuple[str, ...]
    """The keys in which a ControlNet's config must equal its denoiser's."""
    new_settings: Callable[[Components, Config], dict[str, Any]]
    """Gives the config of a new ControlNet for the denoiser."""


class ControlledComponents(Components):
    """A pipeline's components with a ControlNet among them: `controlnet.init_from`, or a new one."""

    def __init__(self, files: ModelFiles, config: Config, family: str, denoiser: str, kind: ControlNetKind) -> None:
        super().__init__(files, config.model, family, denoiser)
        self.kind = kind
        self._run_config = config
        self._path = config.controlnet.init_from
        if not self._path:
            return
        if is_single_file(self._path):
            raise UsageError(f"{_INIT_KEY}: {self._path} has no config. Name a hub id, or a folder with a config.json.")
        files.add(CONTROLNET, kind.model_class, self._path, _INIT_KEY)
        self._check_fits()

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        return self._create_controlnet(dtype) if self._is_new(component) else super().load(component, dtype)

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
            return self.kind.new_settings(self, self._run_config)
        return super()._read_settings(component)

    def _create_controlnet(self, dtype: torch.dtype | None) -> Any:
        """A new ControlNet, as diffusers' `from_unet` and `from_transformer` make it.

        Unlike theirs, its random layers depend only on the seed, and the layers that it copies stay memory-mapped.
        """
        controlnet = self.on_meta_device(CONTROLNET)
        denoiser_state = self.load(self.denoiser, dtype).state_dict()
        state = {}
        for name, tensor in controlnet.state_dict().items():
            state[name] = denoiser_state[name] if name in denoiser_state else torch.zeros(tensor.shape, dtype=dtype)
        controlnet.requires_grad_(False).load_state_dict(state, assign=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._run_config.seed % 2**63)
            for name, layer in controlnet.named_modules():
                if _CONDITION_ENCODER.match(name) and isinstance(layer, torch.nn.Conv2d):
                    layer.reset_parameters()
        return controlnet.eval()

    def _check_fits(self) -> None:
        settings = self.settings(CONTROLNET)
        where = f"{_INIT_KEY}: {self._path}"
        class_name = settings.get("_class_name")
        if class_name != self.kind.model_class:
            raise UsageError(f"{where} is a {class_name}, and {self.family} takes a {self.kind.model_class}.")
        for key in self.kind.shared_settings:
            wanted = self.denoiser_settings[key]
            if settings[key] != wanted:
                raise UsageError(
                    f"{where} has {key} {settings[key]}, and the {self.denoiser} has {wanted}. It is another model's."
                )
        if settings.get("num_mode") or settings.get("conditioning_channels", 3) != 3:
            raise UsageError(f"{where} takes a mode or further channels beside an RGB image, which is not supported.")


def _new_unet_controlnet_settings(components: Components, config: Config) -> dict[str, Any]:
    changed = config.controlnet.model_dump(exclude_defaults=True)
    if changed:
        raise UsageError(f"controlnet.{min(changed)} is for FLUX.1. A UNet's ControlNet copies its whole encoder.")
    channels: tuple[int, ...] = _CONDITION_CHANNELS  # every published VAE has four levels
    if components.files.has_config("vae"):  # a host that only trains may lack it
        levels = len(components.settings("vae")["block_out_channels"])
        channels = channels[:levels]
    with torch.device("meta"):
        controlnet = diffusers.ControlNetModel.from_unet(
            components.on_meta_device("unet"),
            conditioning_embedding_out_channels=channels,
            load_weights_from_unet=False,
        )
    return json.loads(controlnet.to_json_string())


def _new_flux1_controlnet_settings(components: Components, config: Config) -> dict[str, Any]:
    denoiser = components.denoiser_settings
    settings: dict[str, Any] = {"_class_name": "FluxControlNetModel"}
    for key in inspect.signature(diffusers.FluxControlNetModel.__init__).parameters:
        if key != "self" and key in denoiser:
            settings[key] = denoiser[key]
    settings["num_layers"] = min(config.controlnet.layers, denoiser["num_layers"])
    settings["num_single_layers"] = min(config.controlnet.single_layers, denoiser["num_single_layers"])
    return settings


class ControlledFamily(Family):
    """What a family gains with a ControlNet. It comes before that family among a subclass's bases."""

    has_controlnet = True
    controlnet_kind: ClassVar[ControlNetKind]

    @classmethod
    def open_components(cls, files: ModelFiles, config: Config) -> Components:
        return ControlledComponents(files, config, cls.name, cls.denoiser, cls.controlnet_kind)

    def check_config(self) -> None:
        if self.model_config.reference_resolution:
            raise UsageError("model.reference_resolution is for editing models. A condition has its target's size.")
        super().check_config()
        self.components.settings(CONTROLNET)  # which refuses the `controlnet` keys that this family does not read

    @cached_property
    def networks(self) -> list[str]:
        return [CONTROLNET, self.denoiser]


class SDControlNet(ControlledFamily, SD):
    controlnet_kind = ControlNetKind(
        model_class="ControlNetModel",
        pipeline_class="StableDiffusionControlNetPipeline",
        shared_settings=("in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim"),
        new_settings=_new_unet_controlnet_settings,
    )

    @cached_property
    def reference(self) -> Condition:
        return PixelCondition(self)

    def predict(self, unet: Any, batch: DenoiserBatch) -> Tensor:
        arguments = self.unet_arguments(batch)
        pixels = batch.inputs[PixelCondition.name]["levels_1"].float() / 255
        down, middle = batch.networks[CONTROLNET](batch.noisy, batch.timesteps, controlnet_cond=pixels, **arguments)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return unet(batch.noisy, batch.timesteps, **arguments, **residuals)[0]


class SDXLControlNet(SDControlNet, SDXL):
    controlnet_kind = SDControlNet.controlnet_kind._replace(pipeline_class="StableDiffusionXLControlNetPipeline")


class Flux1ControlNet(ControlledFamily, Flux1):
    stages = None
    controlnet_kind = ControlNetKind(
        model_class="FluxControlNetModel",
        pipeline_class="FluxControlNetPipeline",
        shared_settings=(
            "in_channels",
            "attention_head_dim",
            "num_attention_heads",
            "joint_attention_dim",
            "pooled_projection_dim",
        ),
        new_settings=_new_flux1_controlnet_settings,
    )

    @cached_property
    def reference(self) -> Condition:
        return PixelCondition(self) if self._takes_pixels else Condition(self)

    def predict(self, transformer: Any, batch: DenoiserBatch) -> Tensor:
        if self._takes_pixels:
            condition = batch.inputs[PixelCondition.name]["levels_1"].float() / 127.5 - 1
        else:
            condition = pack(batch.inputs[Condition.name]["mean_1"])
        arguments = self.transformer_arguments(batch)
        controlnet_arguments = arguments | {"guidance": self.guidance_input(batch.sigmas, self._controlnet_config)}
        double, single = batch.networks[CONTROLNET](controlnet_cond=condition, **controlnet_arguments)
        tokens = transformer(
            **arguments,
            controlnet_block_samples=double,
            controlnet_single_block_samples=single,
            controlnet_blocks_repeat=self._takes_pixels,
        )[0]
        return unpack(tokens, like=batch.noisy)

    def generate(self, pipeline: Any, request: SampleRequest) -> NDArray:
        options = request.options | request.image_argument("control_image")
        return super().generate(pipeline, replace(request, options=options))

    def is_unused(self, name: str) -> bool:
        """A ControlNet's block is unused if the denoiser reads neither its residual nor that of a later block."""
        match = _FLUX1_BLOCK.match(name)
        if not match:
            return False
        block_list, number, layer = match[1], int(match[2]), match[3]
        double_read = self._residuals_read("num_layers")
        single_read = self._residuals_read("num_single_layers")
        if "single" in block_list:
            return number >= single_read
        if block_list == "controlnet":
            return number >= double_read
        if single_read:  # the single blocks read both streams of every double block
            return False
        is_last_text_layer = number == double_read - 1 and layer.startswith(("attn.to_add_out.", "ff_context."))
        return number >= double_read or is_last_text_layer

    def _residuals_read(self, depth_key: str) -> int:
        """How many of the ControlNet's residuals the denoiser reads, among the blocks that `depth_key` counts.

        It gives each residual to equally many blocks. So 19 blocks take 6 residuals in fours, and never read the sixth.
        """
        blocks = self.config[depth_key]
        residuals = self._controlnet_config[depth_key]
        if not residuals:
            return 0
        if self._takes_pixels and depth_key == "num_layers":  # these take the residuals in turn
            return min(residuals, blocks)
        blocks_per_residual = math.ceil(blocks / residuals)
        return math.ceil(blocks / blocks_per_residual)

    @property
    def _controlnet_config(self) -> dict[str, Any]:
        return self.components.settings(CONTROLNET)

    @property
    def _takes_pixels(self) -> bool:
        """Whether the ControlNet encodes its condition itself, as those of XLabs do, instead of taking a latent."""
        return self._controlnet_config.get("conditioning_embedding_channels") is not None


CONTROLNETS: dict[type[Family], type[Family]] = {SD: SDControlNet, SDXL: SDXLControlNet, Flux1: Flux1ControlNet}
