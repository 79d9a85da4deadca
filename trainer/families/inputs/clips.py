"""The inputs of a video model. Its VAE is causal: the first frame is encoded alone, and the rest four at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import CacheConfig
from trainer.data.clips import Frames
from trainer.families.inputs import Input, Rows, Shapes, Sizes, Tensors, frames_of
from trainer.families.inputs.latents import Mask, PatchedLatent, to_pixels
from trainer.families.loading.components import Components

FRAMES_IN_A_LATENT = 4
_PUBLISHED_CLIP_PATCHES = 16  # along one side of the image encoder's input


class ClipFormat(NamedTuple):
    """The clips that a video model was trained on, which are the defaults of `data.fps` and `data.frames`."""

    fps: float
    lengths: tuple[int, ...]


class CausalLatent(PatchedLatent):
    """The latent of Wan's VAE, which Qwen-Image has too."""

    memory_format = torch.preserve_format  # the VAE has both 2-D and 3-D kernels

    @property
    def downscale(self) -> int:
        vae = self._components.settings("vae")
        halvings = len(vae["temperal_downsample"])
        return int(2**halvings * (vae.get("patch_size") or 1))

    def _statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        mean, std = statistics.view(2, -1, 1, 1, 1)
        return mean, std

    def _enable_tiling(self, vae: Any, side: int) -> None:
        stride = side * 3 // 4
        vae.enable_tiling(side, side, stride, stride)


class CausalImageLatent(CausalLatent):
    """An image's latent from a video VAE, which sees it as a clip of one frame. Its grid is (height, width)."""

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return super().decode(vae, latents.unsqueeze(2))[:, :, 0]

    def posterior(self, vae: Any, pixels: Tensor) -> Tensors:
        clips = super().posterior(vae, pixels.unsqueeze(2))
        return {name: clip[:, :, 0] for name, clip in clips.items()}


class ClipLatent(CausalLatent):
    """A clip's latent. Its grid is (latent frames, height, width)."""

    def grid(self, sizes: Sizes) -> tuple[int, ...]:
        latent_frames = (frames_of(sizes) - 1) // FRAMES_IN_A_LATENT + 1
        return latent_frames, *super().grid(sizes)

    def encode(self, vae: Any, clips: list[Frames]) -> Rows:  # type: ignore[override]
        return self.posterior(vae, _clip_pixels(clips, vae))


class ClipMask(Mask):
    """A clip's mask. Each latent frame gets the mean of the frames that the VAE encodes into it."""

    def encode(self, _: None, masks: list[Frames]) -> Rows:
        cells = torch.stack([self._cell_weights(frames).transpose(0, 1) for frames in masks])
        first = cells[:, :, :1]
        groups = cells.shape[2] // FRAMES_IN_A_LATENT
        later = cells[:, :, 1:].unflatten(2, (groups, FRAMES_IN_A_LATENT)).mean(3)
        return {"mask": torch.cat([first, later], dim=2)}


class ContinuationMask(ClipMask):
    """A clip's mask without the first latent frame, which the denoiser gets clean.

    The other frames are weighted up, so that the loss stays a mean over the frames that are scored.
    """

    def collate(self, entries: Sequence[Tensors]) -> Rows:
        masks = super().collate(entries)["mask"]
        masks[:, :, 0] = 0
        frames = masks.shape[2]
        return {"mask": masks * frames / (frames - 1)}


class FirstFrame(Input):
    """`mean`: (channels, 1, height, width), the posterior mode of a clip's first frame, normalised like the latent."""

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

    def shapes(self, sizes: Sizes) -> Shapes:
        return {"mean": self._latent.shapes({"image": sizes["image"]})["mean"]}

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        return self._latent.load(dtype, device, tile)

    def encode(self, vae: Any, clips: list[Frames]) -> Rows:
        return {"mean": self._latent.posterior(vae, self._pixels(clips, vae))["mean"]}

    def _pixels(self, clips: list[Frames], vae: Any) -> Tensor:
        return _clip_pixels([frames[:1] for frames in clips], vae)


class PaddedFirstFrame(FirstFrame):
    """The latent of a clip's first frame followed by mid-grey frames, which do not encode to zeros."""

    def shapes(self, sizes: Sizes) -> Shapes:
        return {"mean": self._latent.shapes(sizes)["mean"]}

    def _pixels(self, clips: list[Frames], vae: Any) -> Tensor:
        grey_frames = len(clips[0]) - 1
        return torch.nn.functional.pad(super()._pixels(clips, vae), (0, 0, 0, 0, 0, grey_frames))


class FirstFrameEmbedding(Input):
    """`sequence`: (tokens, width), CLIP's penultimate hidden state of a clip's first frame."""

    name = "first_frame_embedding"
    fields = ("first frame",)
    encoder_name = "image encoder"

    @property
    def encoders(self) -> list[str]:
        return ["image_encoder", "image_processor"]

    def shapes(self, sizes: Sizes) -> Shapes:
        files = self._components.files
        patches = _PUBLISHED_CLIP_PATCHES
        if files.has_config("image_encoder"):  # a host that only trains may lack it
            clip = files.config("image_encoder")
            patches = clip["image_size"] // clip["patch_size"]
        return {"sequence": (patches**2 + 1, self._components.denoiser_settings["image_dim"])}

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        encoder = self._components.load("image_encoder", dtype)
        processor = self._components.load("image_processor", dtype)
        return self._components.assemble({"image_encoder": encoder.to(device), "image_processor": processor})

    def encode(self, pipeline: Any, clips: list[Frames]) -> Rows:
        first_frames = [frames[0] for frames in clips]
        return {"sequence": pipeline.encode_image(first_frames, pipeline.image_encoder.device)}


def _clip_pixels(clips: list[Frames], vae: Any) -> Tensor:
    """The clips as (batch, channels, frames, height, width) in [-1, 1], on the VAE's device and in its dtype."""
    return torch.stack([to_pixels(frames, vae.device).to(vae.dtype).transpose(0, 1) for frames in clips])
