"""`method: controlnet`: a ControlNet (Zhang et al. 2023) is trained beside a family's frozen denoiser."""

import inspect
import json
import math
import re
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers import ControlNetModel, FluxControlNetModel
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.families.base import Family, Models
from trainer.families.inputs import Inputs
from trainer.families.inputs.references import Condition, PixelCondition
from trainer.families.loading.components import Components
from trainer.families.loading.controlnet import CONTROLNET, ControlledComponents, ControlNetKind
from trainer.families.loading.files import ModelFiles
from trainer.families.models.flux1 import Flux1
from trainer.families.models.sd import SD
from trainer.families.models.sdxl import SDXL
from trainer.plugins import pack, unpack

_CONDITION_CHANNELS = (16, 32, 96, 256)  # one for the pixels, and one for each time that the VAE halves them


def _for_unet(components: Components, config: Config) -> dict[str, Any]:
    if changed := config.controlnet.model_dump(exclude_defaults=True):
        raise UsageError(f"controlnet.{min(changed)} is for FLUX.1. A UNet's ControlNet copies its whole encoder.")
    # A host that only trains may lack the VAE, and every published one has four levels.
    levels = len(components.settings("vae")["block_out_channels"]) if components.files.has_config("vae") else None
    options = {"conditioning_embedding_out_channels": _CONDITION_CHANNELS[:levels], "load_weights_from_unet": False}
    with torch.device("meta"):
        model: Any = ControlNetModel.from_unet(components.on_meta_device("unet"), **options)
    return json.loads(model.to_json_string())


def _for_flux1(components: Components, config: Config) -> dict[str, Any]:
    denoiser, parameters = components.denoiser_settings, inspect.signature(FluxControlNetModel.__init__).parameters
    depths = {"num_layers": config.controlnet.layers, "num_single_layers": config.controlnet.single_layers}
    copied = {key: min(depths[key], value) if key in depths else value for key, value in denoiser.items()}
    return {"_class_name": "FluxControlNetModel"} | {
        key: copied[key] for key in parameters if key in copied.keys() - {"self"}
    }


class _Controlled(Family):
    _kind: ClassVar[ControlNetKind]
    has_controlnet = True

    @property
    def networks(self) -> list[str]:
        return [CONTROLNET, self.denoiser]

    def _open_components(self, config: Config) -> Components:
        return ControlledComponents(self.files, config, self.name, self.denoiser, self._kind)

    def check_config(self) -> None:
        super().check_config()
        self.components.settings(CONTROLNET)
        if self._config.reference_resolution:
            raise UsageError("model.reference_resolution is for editing models. A condition has its target's size.")


class SDControlNet(_Controlled, SD):
    _kind = ControlNetKind(
        "ControlNetModel",
        "StableDiffusionControlNetPipeline",
        ("in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim"),
        _for_unet,
    )
    _reference_class = PixelCondition

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        arguments, pixels = self._arguments(inputs), inputs[PixelCondition.name]["levels_1"].float() / 255
        down, middle = models[CONTROLNET](noisy, timesteps, controlnet_cond=pixels, **arguments)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return models["unet"](noisy, timesteps, **arguments, **residuals)[0]


class SDXLControlNet(SDControlNet, SDXL):
    _kind = SDControlNet._kind._replace(pipeline_class="StableDiffusionXLControlNetPipeline")


class Flux1ControlNet(_Controlled, Flux1):
    stages = None
    _kind = ControlNetKind(
        "FluxControlNetModel",
        "FluxControlNetPipeline",
        ("in_channels", "attention_head_dim", "num_attention_heads", "joint_attention_dim", "pooled_projection_dim"),
        _for_flux1,
    )
    _reference_argument = "control_image"

    def __init__(self, files: ModelFiles, config: Config) -> None:
        super().__init__(files, config)
        self._own = self.components.settings(CONTROLNET)
        self._takes_pixels = self._own.get("conditioning_embedding_channels") is not None  # as XLabs' do
        self.reference = (PixelCondition if self._takes_pixels else Condition)(self.components, self.latent)

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        if self._takes_pixels:
            condition = inputs[PixelCondition.name]["levels_1"].float() / 127.5 - 1
        else:
            condition = pack(inputs[Condition.name]["mean_1"])
        arguments = self._arguments(noisy, timesteps, inputs)
        guidance = self._guidance(timesteps, embedded=self._own["guidance_embeds"])
        double, single = models[CONTROLNET](controlnet_cond=condition, **arguments | {"guidance": guidance})
        residuals = {"controlnet_block_samples": double, "controlnet_single_block_samples": single}
        tokens = models[self.denoiser](**arguments, **residuals, controlnet_blocks_repeat=self._takes_pixels)[0]
        return unpack(tokens, like=noisy)

    def is_unused(self, name: str) -> bool:
        if not (
            block := re.match(
                r"(controlnet_|controlnet_single_|transformer_|single_transformer_)blocks\.(\d+)\.(.*)", name
            )
        ):
            return False
        double, single = self._residuals_read
        kind, number, layer = block[1], int(block[2]), block[3]
        if kind != "transformer_":
            return number >= (single if "single" in kind else double)
        is_last_text = number == double - 1 and layer.startswith(("attn.to_add_out.", "ff_context."))
        return not single and (number >= double or is_last_text)

    @cached_property
    def _residuals_read(self) -> tuple[int, int]:
        """The denoiser gives each residual to equally many blocks, which can leave none for the last residuals."""

        def spread(key: str) -> int:
            blocks, residuals = self._settings[key], self._own[key]
            return residuals and math.ceil(blocks / math.ceil(blocks / residuals))

        in_turn = min(self._own["num_layers"], self._settings["num_layers"])
        return in_turn if self._takes_pixels else spread("num_layers"), spread("num_single_layers")


CONTROLNETS: dict[type[Family], type[Family]] = {SD: SDControlNet, SDXL: SDXLControlNet, Flux1: Flux1ControlNet}
