"""Unconditional diffusion on pixels (Ho et al. 2020): a UNet2DModel, with no VAE and no text."""

import logging
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.loaders import PeftAdapterMixin
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.families.base import Family, ImageRequest, Models, modules_of
from trainer.families.inputs import Inputs, Rows, Sizes, Tensors
from trainer.families.inputs.latents import Latent, to_pixels
from trainer.families.lora_layout import ATTENTION, LoraLayout

log = logging.getLogger(__name__)

_MODES = {1: "L", 3: "RGB"}


class Pixels(Latent):
    """The image itself, in [-1, 1]."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"channels": self._components.denoiser_settings["in_channels"]}

    @property
    def side_multiple(self) -> int:
        return int(2 ** (len(self._components.denoiser_settings["block_out_channels"]) - 1))

    @property
    def native_resolution(self) -> int:
        if not (size := self._components.denoiser_settings["sample_size"]):
            raise UsageError("This model's config has no sample_size. Set data.resolution.")
        return size if isinstance(size, int) else round((size[0] * size[1]) ** 0.5)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {"mean": (self.settings["channels"], *self.grid(sizes))}

    def encode(self, _: None, images: list[Image.Image]) -> Rows:
        return {"mean": to_pixels([image.convert(_MODES[self.settings["channels"]]) for image in images])}


class AdaptableUNet(UNet2DModel, PeftAdapterMixin):
    """diffusers gives neither this UNet nor its pipelines a LoRA loader."""


class DDPMLora(LoraLayout):
    targets = (*ATTENTION, "conv1", "conv2")  # most of these UNets have only six attention layers
    comfy_prefix = None

    def load_into(self, models: dict[str, Any], source: str | Tensors, *, is_lokr: bool, **options: Any) -> None:
        models["unet"].__class__ = AdaptableUNet
        models["unet"].load_lora_adapter(source, prefix="unet", **options)

    def usage(self, arguments: str, *, is_lokr: bool) -> list[str]:
        return [
            "\nfrom diffusers.loaders import PeftAdapterMixin  # this UNet has no LoRA loader of its own\n",
            'pipeline.unet.__class__ = type("UNet2DModel", (type(pipeline.unet), PeftAdapterMixin), {})',
            f'pipeline.unet.load_lora_adapter({arguments}, prefix="unet")',
        ]


class DDPM(Family):
    name = "ddpm"
    has_lora_loader = False
    pipeline_classes = ("DDPMPipeline", "DDIMPipeline")
    denoiser = "unet"
    architecture = "ddpm"
    schedulers = ("DDIMScheduler", "DDPMScheduler", "DPMSolverMultistepScheduler")
    takes_negative_prompt = False
    _latent_class, _lora_class = Pixels, DDPMLora

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return models["unet"](noisy, timesteps, return_dict=False)[0]

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        scheduler, config = pipeline.scheduler, pipeline.scheduler.config
        skips_timesteps = request.steps and request.steps < config.num_train_timesteps
        if skips_timesteps and isinstance(scheduler, DDPMScheduler) and config.variance_type == "fixed_large":
            scheduler = self._scheduler_for_few_steps
        sized = type(pipeline)(_SizedUNet(pipeline.unet, request.height, request.width), scheduler)
        sized.set_progress_bar_config(disable=True)
        options |= {"num_inference_steps": request.steps} if request.steps else {}
        return sized(generator=request.generator, output_type="np", **options).images

    def check_config(self) -> None:
        super().check_config()
        config, unet = self._config, self._settings
        if key := next((key for key in ("vae", "max_tokens") if getattr(config, key)), None):
            raise UsageError(f"model.{key} would do nothing: this {self.name} model has no VAE and no text encoder.")
        if unet["num_class_embeds"] or unet["class_embed_type"]:
            raise UsageError(f"model.path: {config.path} is class-conditional, which is not supported.")
        if unet["in_channels"] not in _MODES or unet["out_channels"] != unet["in_channels"]:
            raise UsageError(
                f"model.path: {config.path} maps {unet['in_channels']} channels to {unet['out_channels']}. "
                "Only grey and RGB models without a learned variance are supported."
            )

    def blocks(self, network: Any) -> list[nn.Module]:
        return modules_of(network, "ResnetBlock2D", "Attention")

    @cached_property
    def _scheduler_for_few_steps(self) -> Any:
        """The larger variance leaves images grainy when timesteps are skipped (Song et al. 2021, sec. 5.1)."""
        log.info("sample.steps skips timesteps, so samples use the variance_type fixed_small instead of fixed_large")
        return DDPMScheduler.from_config(self.components.scheduler_config, variance_type="fixed_small")


class _SizedUNet(nn.Module):
    """The UNet as these pipelines need it. They take the image's size and dtype from it, and have no callback."""

    dtype = torch.float32  # the sampler's small steps would vanish in 16 bits

    def __init__(self, unet: Any, height: int, width: int) -> None:
        super().__init__()
        self._unet, self.device = unet, unet.device
        self.config = SimpleNamespace(in_channels=unet.config.in_channels, sample_size=(height, width))

    def forward(self, image: Tensor, timestep: Tensor) -> Any:
        activity.current().advance(0)
        return SimpleNamespace(sample=self._unet(image.to(self._unet.dtype), timestep, return_dict=False)[0].float())
