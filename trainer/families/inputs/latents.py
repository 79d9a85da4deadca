"""The inputs on the denoiser's grid: the latent that is noised, and the mask that weighs its loss."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config.schema import CacheConfig
from trainer.families.inputs import Input, Rows, Sizes, Tensors
from trainer.families.loading.components import Components


class Latent(Input):
    """`mean`, and `std` if training samples the posterior. Both are (channels, *grid), in the denoiser's units."""

    name = "latent"
    fields = ("image",)

    @property
    def downscale(self) -> int:
        """The number of pixels along one side of a latent cell."""
        return 1

    @property
    @abstractmethod
    def side_multiple(self) -> int:
        """The number of pixels that an image's sides must be a multiple of."""

    @property
    def native_resolution(self) -> int:
        return int(self._components.denoiser_settings.get("sample_size", 128)) * self.downscale

    def grid(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(side // self.downscale for side in sizes["image"])


class VaeLatent(Latent):
    encoder_name = "VAE"
    patch_size: ClassVar[int] = 1
    """The number of latent cells along one side of a denoiser's token."""
    tensor_names: ClassVar[tuple[str, ...]] = ("mean", "std")
    memory_format: ClassVar[torch.memory_format] = torch.channels_last

    @property
    def encoders(self) -> list[str]:
        return ["vae"]

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self._components.settings("vae")["block_out_channels"]) - 1))

    @property
    def side_multiple(self) -> int:
        return self.downscale * self.patch_size

    def key_suffix(self, cache: CacheConfig, sizes: Sizes) -> list[object]:
        return [cache.vae_tile] if cache.vae_tile and max(sizes["image"]) > cache.vae_tile else []

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        vae = self._components.settings("vae")
        return dict.fromkeys(self.tensor_names, (vae.get("latent_channels") or vae["z_dim"], *self.grid(sizes)))

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        vae = self._components.load("vae", dtype)
        if tile:
            self._enable_tiling(vae, tile)
        return vae.to(device, memory_format=self.memory_format)

    def encode(self, vae: Any, images: list[Image.Image]) -> Rows:
        return self._posterior(vae, to_pixels(images, vae.device).to(vae.dtype))

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """The pixels of latents that are (batch, channels, *grid), in the VAE's own units."""
        return vae.decode(latents).sample

    def _posterior(self, vae: Any, pixels: Tensor) -> Tensors:
        posterior = vae.encode(pixels).latent_dist
        centre, spread = self._statistics(vae)
        return {"mean": (posterior.mean.float() - centre) / spread, "std": posterior.std.float() / spread}

    def _statistics(self, vae: Any) -> tuple[Tensor | float, Tensor | float]:
        """The mean and standard deviation that normalise the VAE's latents."""
        return vae.config.shift_factor or 0.0, 1 / vae.config.scaling_factor

    def _enable_tiling(self, vae: Any, side: int) -> None:
        """Encode larger images in squares of `side` pixels, which overlap by a quarter."""
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = side, side // self.downscale


class Mask(Input):
    """`mask`: (1, *grid), the weight in [0, 1] of each latent cell's loss."""

    name = "mask"
    fields = ("mask",)
    keeps_fp32 = True

    def __init__(self, components: Components, latent: Latent) -> None:
        super().__init__(components)
        self._latent = latent

    @property
    def encoders(self) -> list[str]:
        return self._latent.encoders  # they set its grid

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {"mask": (1, *self._latent.grid(sizes))}

    def encode(self, _: None, masks: list[Image.Image]) -> Rows:
        cells = np.array([mask.reduce(self._latent.downscale) for mask in masks])
        return {"mask": torch.from_numpy(cells)[:, None] / 255}

    def default(self, latent: Tensor) -> Tensors:
        return {"mask": torch.ones(1, *latent.shape[1:])}


def to_pixels(images: list[Image.Image], device: torch.device | None = None) -> Tensor:
    """The images as (batch, channels, height, width) in [-1, 1], stored channels-last."""
    pixels = torch.from_numpy(np.array([np.atleast_3d(np.asarray(image)) for image in images]))
    return pixels.to(device).permute(0, 3, 1, 2) / 127.5 - 1
