"""What a plug-in is written against. These names are stable, and docs/plugins.md describes them.

A package registers its classes and functions under the entry points `steadytune.families`, `steadytune.losses` and
`steadytune.callbacks`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from trainer.config import Config

__all__ = ["Batch", "Callback", "Family", "Request", "Step", "pack", "unpack"]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One micro-batch, whose samples have equal sizes."""

    noisy: Tensor
    """(batch, channels, height, width), or for video (batch, channels, frames, height, width): fp32 latents."""
    sigmas: Tensor
    """(batch,), in fp32: 0 is the clean latent, and 1 is pure noise."""
    text: Mapping[str, list[Tensor]]
    """What `encode_text` gave, with a list of the samples' tensors under each name."""
    references: list[Tensor]
    """Each reference's clean latents, (batch, channels, height, width)."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One image or clip to generate."""

    text: Mapping[str, Tensor]
    """What `encode_text` gave for the prompt, as a batch of one."""
    negative: Mapping[str, Tensor]
    references: list[Image.Image]
    """At the sizes that `reference_size` gave."""
    options: dict[str, Any]
    """Arguments for a pipeline: `height`, `width`, `generator` and `output_type`, for video `num_frames`, and where
    the config sets them `num_inference_steps` and `guidance_scale`."""


class Family(ABC):
    """A flow-matching model in diffusers' layout, with a `transformer`, a `vae`, a `scheduler` and text encoders."""

    name: ClassVar[str]
    """The same as its entry point's. Caches and checkpoints record it."""
    pipeline: ClassVar[type]
    """The pipeline's class, by which the model is detected."""
    classes: ClassVar[tuple[type, ...]] = ()
    """The classes of components that neither diffusers nor transformers has."""
    version: ClassVar[int] = 1
    """Raise it when `encode_text` would give other tensors, so that captions are encoded again."""
    default_tokens: ClassVar[int] = 512
    trims_text: ClassVar[bool] = False
    """Whether `sequence` has as many tokens as its caption, and not always the most."""
    unguided: ClassVar[float] = 1.0
    """The `guidance_scale` at which the pipeline does not guide."""
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    comfy_prefix: ClassVar[str | None] = None
    """What ComfyUI expects before each `original_name` in a LoRA. Without it, no file is written for ComfyUI."""
    references: ClassVar[range] = range(1)
    """The numbers of references that a sample may have."""
    fps: ClassVar[float | None] = None
    """A video model's frame rate. Its VAE must be Wan's."""
    clip_lengths: ClassVar[tuple[int, ...]] = (1, 17, 33)

    def __init__(self, config: Mapping[str, Any], max_tokens: int) -> None:
        self.config, self.max_tokens = config, max_tokens
        """The transformer's config, and `model.max_tokens` or its default."""

    @abstractmethod
    def encode_text(self, pipeline: Any, caption: str) -> dict[str, Tensor]:
        """`sequence` (tokens, ...) and any other tensors. The pipeline has only its text encoders and tokenizers."""

    @abstractmethod
    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that `encode_text` gives for the longest caption."""

    @abstractmethod
    def predict(self, transformer: Any, batch: Batch) -> Tensor:
        """The velocity, noise - clean, in the shape of `batch.noisy`.

        Every rank must run the same layers equally often, whatever its batch holds. The tensors may be on the meta
        device, so no branch can depend on their values.
        """

    @abstractmethod
    def generate(self, pipeline: Any, request: Request) -> NDArray:
        """(frames, height, width, channels) in [0, 1]. The pipeline has no text encoders."""

    def original_name(self, name: str) -> str:
        """The name that ComfyUI has for one of the transformer's layers or tensors."""
        return name

    def reference_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width to which the pipeline scales a reference. They are rounded down to whole tokens."""
        return height, width


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    steps: int
    """The number of the run's last step."""
    config: Config
    weights: Mapping[str, Tensor]
    """Copies of the trained weights by name, whole and on the CPU. Empty unless the callback `needs_weights`."""
    trainer: Any = None
    """The running `Trainer`, which the built-in callbacks use. Unlike the fields above, it is not stable."""


class Callback(ABC):
    """Work between two steps, which must not change the model. Validation, snapshots and samples are callbacks too.

    A plug-in's is built from the keyword arguments under its name in the config's `callbacks`.
    """

    every: int = 100
    """It runs after every so many steps, and after the last."""
    needs_weights: bool = False
    runs_before_training: ClassVar[bool] = False
    """Whether it also runs at step 0."""
    runs_on_every_rank: ClassVar[bool] = False
    """By default only rank 0 runs it, and its failure costs a warning. One that runs on every rank may use collectives,
    so its failure ends the run. It stores its own results, and answers `has_results_for`."""

    @abstractmethod
    def on_step(self, step: Step) -> Mapping[str, float] | None:
        """The numbers that it returns go to the report and the trackers."""

    def before_model_loads(self, reader: Any, device: Any) -> None:  # noqa: B027
        """Do what needs the device to itself, such as encoding prompts. `reader` reads the cache."""

    def has_results_for(self, step: int) -> bool:
        """Whether an earlier start has finished this step's work. If not, a resume from that step runs it again."""
        return False


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) to (batch, tokens, 4 x channels): a token for each 2 x 2 patch, row by row."""
    return nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    """The inverse of `pack`. The tokens past those of `like`, such as references', are dropped."""
    rows, columns = like.shape[2] // 2, like.shape[3] // 2
    return nn.functional.pixel_shuffle(tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), 2)
