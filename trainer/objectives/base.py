"""The interface of an objective, and the batch and the model that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from trainer.families.inputs import Inputs
from trainer.families.noise import NoiseProcess


@dataclass(frozen=True, kw_only=True)
class Batch:
    """B samples of one size, with their random numbers already drawn.

    Latents go by name, so that a sample may have several. The latent of its image or clip is called `latent`.
    """

    clean: dict[str, Tensor]
    """The latents, each (B, channels, *grid) in fp32."""
    noise: dict[str, Tensor]
    """The noise for each latent, in the same shape."""
    masks: dict[str, Tensor]
    """How much each position of each latent counts in the loss, (B, 1, *grid)."""
    timesteps: Tensor
    """(B,): int64 indices of the schedule for diffusion, or fp32 sigmas in [0, 1] for flow matching."""
    inputs: Inputs
    """What the denoiser is conditioned on, such as the encoded captions. See `Family.predict`."""


class Model(Protocol):
    """The networks that are being trained, as an objective sees them."""

    def predict(self, noisy: Mapping[str, Tensor], timesteps: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        """One forward pass: the denoiser's estimate of the target of each noisy latent."""

    def adapter(self, name: str | None = ..., strength: float = 1) -> AbstractContextManager[None]:
        """Inside the block, `predict` runs the adapter `name` at that strength. With None it runs the frozen model.

        For example, `with model.adapter(None), torch.no_grad():` gives a reference prediction, and
        `with model.adapter(strength=-1):` the other end of a slider. The passes may share one backward pass, which
        comes after their blocks. It raises in a run that trains no adapter, since that has no frozen model.

        Two things do not follow the block. The captions in `batch.inputs` have been encoded before it, which under
        `lora.text_encoder` is with the trained adapter. And `train.token_routing` routes only passes with gradients.
        """


class Objective(ABC):
    """A loss. Training, validation, the test of the weights and the memory estimate all call `loss`."""

    def __init__(self, process: NoiseProcess) -> None:
        self.process = process

    @abstractmethod
    def loss(self, model: Model, batch: Batch) -> Tensor:
        """Each sample's loss, (B,). Every rank must make the same forward passes, whatever its batch holds."""

    @abstractmethod
    def loss_weights(self, timesteps: Tensor) -> Tensor:
        """The weight of each sample in the step's loss. The report shows a sample's loss without it."""

    @abstractmethod
    def compile(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Replace the arithmetic after the forward passes by what `compiler` makes of it."""

    def timesteps(self, quantiles: Tensor, grid: Sequence[int]) -> Tensor:
        """The timesteps to train at, given a random quantile for each sample."""
        return self.process.timesteps(quantiles, grid)
