"""What the denoiser is given, and what it should answer. All of it in fp32."""

from typing import Any, NamedTuple, Protocol

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from trainer.errors import UsageError


class Noised(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor


class Objective(Protocol):
    name: str

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        """`quantile` is uniform in [0, 1) for each sample, and picks its noise level."""


class Diffusion:
    """Variance-preserving diffusion (Ho et al. 2020, eq. 4), predicting noise or v (Salimans and Ho 2022)."""

    def __init__(self, scheduler_config: dict[str, Any], prediction_type: str) -> None:
        self.name = scheduler_config.get("prediction_type", "epsilon") if prediction_type == "auto" else prediction_type
        if self.name not in ("epsilon", "v_prediction") or "beta_schedule" not in scheduler_config:
            raise UsageError(
                f"The model's scheduler ({scheduler_config.get('_class_name')}, predicting {self.name}) is not "
                "supported. It must have a beta schedule and predict epsilon or v."
            )
        self._alphas_cumprod = DDPMScheduler.from_config(scheduler_config).alphas_cumprod.float()

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        timesteps = (quantile * len(self._alphas_cumprod)).to(torch.long)
        alpha_cumprod = self._alphas_cumprod[timesteps].view(-1, *[1] * (clean.ndim - 1))
        signal, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        target = noise if self.name == "epsilon" else signal * noise - sigma * clean
        return Noised(signal * clean + sigma * noise, timesteps, target)
