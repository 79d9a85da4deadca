"""The inputs of a video model. Its VAE is causal: the first frame is encoded alone, and the rest four at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import CacheConfig
from trainer.data.clips import Frames
from trainer.families.inputs import Input, Rows, Sizes, Tensors, frames_of
from trainer.families.inputs.latents import Mask, VaeLatent, to_pixels
from trainer.families.loading.components import Components

FRAMES_IN_A_LATENT = 4


class ClipFormat(NamedTuple):
    """The clips that a video model was trained on."""

    fps: float
    lengths: tuple[int, ...]
    """The default of `data.frames`."""


class CausalLatent(VaeLatent):
    """The latent of Wan's VAE, which Qwen-Image has too."""

    patch_size = 2
    memory_format = torch.preserve_format  # it has both 2-D and 3-D kernels

    @property
    def downscale(self) -> int:
        vae = self._components.settings("vae")
        return int(2 ** len(vae["temperal_downsample"]) * (vae.get("patch_size") or 1))

    def _statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        mean, std = statistics.view(2, -1, 1, 1, 1)
        return mean, std

    def _enable_tiling(self, vae: Any, side: int) -> None:
        vae.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)


class ClipLatent(CausalLatent):
    """Its grid is (latent frames, height, width)."""

    def grid(self, sizes: Sizes) -> tuple[int, ...]:
        return (frames_of(sizes) - 1) // FRAMES_IN_A_LATENT + 1, *super().grid(sizes)

    def encode(self, vae: Any, clips: list[Frames]) -> Rows:  # type: ignore[override]
        return self._posterior(vae, _to_pixels(clips, vae))

    def mode(self, vae: Any, pixels: Tensor) -> Tensor:
        return self._posterior(vae, pixels)["mean"]


class ClipMask(Mask):
    def encode(self, _: None, masks: list[Frames]) -> Rows:  # type: ignore[override]
        cells = torch.stack([Mask.encode(self, None, frames)["mask"].transpose(0, 1) for frames in masks])
        later = cells[:, :, 1:].unflatten(2, (cells.shape[2] // FRAMES_IN_A_LATENT, FRAMES_IN_A_LATENT)).mean(3)
        return {"mask": torch.cat([cells[:, :, :1], later], dim=2)}


class ContinuationMask(ClipMask):
    """Leaves out the first latent frame, which the denoiser gets clean. The loss stays a mean over what is scored."""

    def collate(self, entries: Sequence[Tensors]) -> Rows:
        masks = super().collate(entries)["mask"]
        masks[:, :, 0] = 0
        return {"mask": masks * masks.shape[2] / (masks.shape[2] - 1)}


class FirstFrame(Input):
    """`mean`: (channels, 1, height, width), the posterior mode of the first frame, normalised like the latent."""

    name = "first_frame"
    fields = ("first frame",)
    encoder_name = "VAE"

    def __init__(self, components: Components, latent: ClipLatent) -> None:
        super().__init__(components)
        self._latent = latent

    @property
    def encoders(self) -> list[str]:
        return self._latent.encoders

    def key_suffix(self, cache: CacheConfig, sizes: Sizes) -> list[object]:
        return self._latent.key_suffix(cache, sizes)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {"mean": self._latent.shapes({"image": sizes["image"]})["mean"]}

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        return self._latent.load(dtype, device, tile)

    def encode(self, vae: Any, clips: list[Frames]) -> Rows:
        return {"mean": self._latent.mode(vae, _to_pixels([frames[:1] for frames in clips], vae))}


class PaddedFirstFrame(FirstFrame):
    """The first frame, followed by mid-grey to the clip's length. Its later latents are not zero."""

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {"mean": self._latent.shapes(sizes)["mean"]}

    def encode(self, vae: Any, clips: list[Frames]) -> Rows:
        first = _to_pixels([frames[:1] for frames in clips], vae)
        return {"mean": self._latent.mode(vae, torch.nn.functional.pad(first, (0, 0, 0, 0, 0, len(clips[0]) - 1)))}


class FirstFrameEmbedding(Input):
    """`sequence`: (tokens, width), CLIP's penultimate hidden state of the clip's first frame."""

    name = "first_frame_embedding"
    fields = ("first frame",)
    encoder_name = "image encoder"

    @property
    def encoders(self) -> list[str]:
        return ["image_encoder", "image_processor"]

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        files = self._components.files
        # A host that only trains may lack the config. The published encoder has 16 x 16 patches.
        clip = files.config("image_encoder") if files.has_config("image_encoder") else None
        patches = clip["image_size"] // clip["patch_size"] if clip else 16
        return {"sequence": (patches**2 + 1, self._components.denoiser_settings["image_dim"])}

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        encoder, processor = (self._components.load(name, dtype) for name in self.encoders)
        return self._components.assemble({"image_encoder": encoder.to(device), "image_processor": processor})

    def encode(self, pipeline: Any, clips: list[Frames]) -> Rows:
        return {"sequence": pipeline.encode_image([frames[0] for frames in clips], pipeline.image_encoder.device)}


def _to_pixels(clips: list[Frames], vae: Any) -> Tensor:
    """(batch, channels, frames, height, width) in [-1, 1]."""
    return torch.stack([to_pixels(frames, vae.device).to(vae.dtype).transpose(0, 1) for frames in clips])
