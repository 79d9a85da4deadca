"""What the flow-matching transformers share."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.config.schema import TimestepsConfig
from trainer.families.base import Family
from trainer.families.distilled import FewSteps
from trainer.families.inputs import Inputs
from trainer.families.inputs.latents import Latent, VaeLatent
from trainer.families.noise import Flow, NoiseProcess

# Training has no unconditional pass. At 1 a distilled model is closest to a plain one, and so changes least.
_TRAINING_GUIDANCE = 1.0


class PatchedLatent(VaeLatent):
    patch_size = 2


class FlowFamily(Family):
    denoiser = "transformer"
    is_flow = True
    schedulers: ClassVar[tuple[str, ...]] = (
        "FlowMatchEulerDiscreteScheduler",
        "FlowMatchLCMScheduler",
        "UniPCMultistepScheduler",
    )
    _latent_class: ClassVar[type[Latent]] = PatchedLatent

    def check_config(self) -> None:
        super().check_config()
        if self._config.prediction_type not in ("auto", "flow"):
            raise UsageError(f"model.prediction_type is {self._config.prediction_type}, but {self.name} predicts flow.")
        if self._config.zero_terminal_snr:
            raise UsageError(f"model.zero_terminal_snr is not for {self.name}, which ends in pure noise already.")

    def noise_process(self, timesteps: TimestepsConfig) -> NoiseProcess:
        scheduler = self._scheduler

        def shift_at(grid: Sequence[int]) -> float:
            if not scheduler.use_dynamic_shifting:
                return float(scheduler.shift)
            mu = self._mu(tokens=token_count(grid))
            return math.exp(mu) if scheduler.time_shift_type == "exponential" else mu

        return Flow(shift_at, timesteps)

    @property
    def _few_steps(self) -> FewSteps:
        return FewSteps(8, None if self._embeds_guidance else 1.0)

    @cached_property
    def _scheduler(self) -> Any:
        config = self.files.config("scheduler") | self.components.scheduler_corrections
        # The multistep solvers keep the shift under another name.
        shift = config.get("flow_shift", 1.0) if config.get("use_flow_sigmas") else config.get("shift", 1.0)
        return FlowMatchEulerDiscreteScheduler.from_config(config | {"shift": shift}).config

    def _mu(self, tokens: int) -> float:
        """The log of the shift, interpolated between the scheduler's two sequence lengths."""
        at = self._scheduler
        along = (tokens - at.base_image_seq_len) / (at.max_image_seq_len - at.base_image_seq_len)
        return float(at.base_shift + along * (at.max_shift - at.base_shift))

    def _guidance(self, sigmas: Tensor, *, embedded: bool | None = None) -> Tensor | None:
        """The guidance input of a network that has it `embedded`, by default the denoiser."""
        guidance = _TRAINING_GUIDANCE if self._config.guidance is None else self._config.guidance
        return torch.full_like(sigmas, guidance) if (self._embeds_guidance if embedded is None else embedded) else None


def token_count(grid: Sequence[int]) -> int:
    return math.prod(grid) // PatchedLatent.patch_size**2


def patch_grid(latents: Tensor) -> tuple[int, int]:
    return latents.shape[2] // 2, latents.shape[3] // 2


def with_references(noisy: Tensor, inputs: Inputs) -> list[Tensor]:
    """The latents whose tokens the denoiser sees: the target's, then each reference's."""
    return [noisy, *(latents.to(noisy.dtype) for latents in inputs.get("reference", {}).values())]


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which would copy even a single part."""
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


def image_positions(images: Sequence[Tensor], spacing: int, *more_axes: int) -> Tensor:
    """Each token's image, row and column, as rows. The images count up from 0, `spacing` apart."""
    grids = [positions(1, *patch_grid(image), *more_axes, device=image.device) for image in images]
    for number, grid in enumerate(grids[1:], 1):
        grid[:, 0].fill_(number * spacing)
    return joined(grids, dim=0)


def positions(*lengths: int, device: torch.device) -> Tensor:
    """The coordinates of every point of a grid, one row each."""
    return torch.cartesian_prod(*(torch.arange(length, device=device) for length in lengths))
