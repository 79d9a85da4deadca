"""The inputs that are made from a sample's references: what an editing model edits, and a ControlNet's condition."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from trainer.config.schema import CacheConfig
from trainer.data.buckets import View
from trainer.data.references import ReferenceView, is_aligned
from trainer.families.inputs import Input, Precisions, Rows, Sizes, Tensors, numbered, reference_sizes
from trainer.families.inputs.latents import Latent, to_pixels
from trainer.families.loading.components import Components

PIPELINE_RESOLUTION = 1024
"""The side of the square whose area every editing pipeline sizes references by."""


class Reference(Input):
    """`mean_1`, `mean_2` and so on: each reference's posterior mode, (channels, *grid), normalised like the latent."""

    name = "reference"
    fields = ("reference",)
    encoder_name = "VAE"
    counts: range = range(1, 11)
    """The numbers of references that a sample may have."""

    def __init__(self, components: Components, latent: Latent) -> None:
        super().__init__(components)
        self._latent = latent
        self.resolution = components.config.reference_resolution or PIPELINE_RESOLUTION

    @property
    def encoders(self) -> list[str]:
        return self._latent.encoders

    @property
    def settings(self) -> dict[str, Any]:
        return {} if self.resolution == PIPELINE_RESOLUTION else {"reference_resolution": self.resolution}

    def key_suffix(self, cache: CacheConfig, sizes: Sizes) -> list[object]:
        (size,) = reference_sizes(sizes)
        return self._latent.key_suffix(cache, {"image": size})

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return numbered({"mean": self._latent.shapes({"image": size})["mean"]} for size in reference_sizes(sizes))

    def largest_size(self, target: tuple[int, ...]) -> tuple[int, ...]:
        """A size that no reference of such a target exceeds by much, for the memory estimate."""
        return (self.resolution - self.resolution % self._latent.side_multiple,) * 2

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        return self._latent.load(dtype, device, tile)

    def encode(self, vae: Any, images: list[Image.Image]) -> Rows:
        return {"mean": self._latent.encode(vae, images)["mean"]}

    def default(self, latent: Tensor) -> Tensors:
        return {}


class Condition(Reference):
    """A ControlNet's condition, which covers its target pixel for pixel."""

    name = "condition"
    counts = range(1, 2)

    def largest_size(self, target: tuple[int, ...]) -> tuple[int, ...]:
        return target

    def view_of(self, height: int, width: int, target: View) -> ReferenceView:
        if not is_aligned(height, width, target):
            raise ValueError(f"it has another shape, {width} x {height}")
        return ReferenceView.aligned(target.height, target.width, target)


class PixelCondition(Condition):
    """`levels_1`: (3, height, width), from 0 to 255. Every precision holds those exactly."""

    name = "condition_pixels"

    @property
    def encoders(self) -> list[str]:
        return []

    def key_suffix(self, cache: CacheConfig, sizes: Sizes) -> list[object]:
        return []

    def precisions(self, cache: CacheConfig) -> Precisions:
        return Precisions("fp32", "fp16")

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return numbered({"levels": (3, *size)} for size in reference_sizes(sizes))

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> None:
        return None

    def encode(self, _: None, images: list[Image.Image]) -> Rows:
        return {"levels": ((to_pixels(images) + 1) * 127.5).round().contiguous()}
