"""Training objectives: the noisy latent that the denoiser gets, and the target that it should predict, in fp32."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.config.schema import TimestepsConfig

_QUANTILES = 1 << 18


class Noised(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor


class Objective(Protocol):
    name: str

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        """`clean` and `noise` are (batch, channels, *grid). `quantile` is (batch,) in [0, 1), and picks timesteps."""

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        """Weights that give the clean latent's loss, times the SNR capped at gamma (Hang et al. 2023, sec. 3.4)."""


class Diffusion:
    """Variance-preserving diffusion (Ho et al. 2020, eq. 4), predicting noise or v (Salimans and Ho 2022)."""

    def __init__(self, scheduler_config: dict[str, Any], prediction_type: str, timesteps: TimestepsConfig) -> None:
        self.name = scheduler_config.get("prediction_type", "epsilon") if prediction_type == "auto" else prediction_type
        if self.name not in ("epsilon", "v_prediction") or "beta_schedule" not in scheduler_config:
            raise UsageError(
                f"The model's scheduler ({scheduler_config.get('_class_name')}, predicting {self.name}) is not "
                "supported. It must have a beta schedule and predict epsilon or v."
            )
        if self.name == "epsilon" and scheduler_config.get("rescale_betas_zero_snr"):
            raise UsageError(
                "A schedule that ends in pure noise (model.zero_terminal_snr, or a model file's ztsnr marker) "
                "needs model.prediction_type v_prediction."
            )
        self._alphas_cumprod = DDPMScheduler.from_config(scheduler_config).alphas_cumprod.float()
        self._config = timesteps

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        times, count = draw_times(self._config, quantile, usual="uniform", shift=1), len(self._alphas_cumprod)
        timesteps = (times * count).to(torch.long).clamp(max=count - 1)
        alpha_cumprod = self._alphas_cumprod[timesteps].view(-1, *[1] * (clean.ndim - 1))
        signal, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        target = noise if self.name == "epsilon" else signal * noise - sigma * clean
        return Noised(signal * clean + sigma * noise, timesteps, target)

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        snr = self._alphas_cumprod[timesteps] / (1 - self._alphas_cumprod[timesteps])
        return snr.clamp(max=gamma) / (snr if self.name == "epsilon" else snr + 1)


class Flow:
    """Rectified flow (Esser et al. 2024, eq. 13). Its timesteps are sigma: 0 at the image, and 1 at the noise."""

    name = "flow"

    def __init__(self, shift_at: Callable[[Sequence[int]], float], timesteps: TimestepsConfig) -> None:
        """`shift_at` gives the model's own shift for a latent grid, such as (height, width)."""
        self._shift_at, self._config = shift_at, timesteps

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        sigmas = draw_times(self._config, quantile, usual="logit_normal", shift=self._shift_at(clean.shape[2:]))
        sigma = sigmas.view(-1, *[1] * (clean.ndim - 1))
        return Noised((1 - sigma) * clean + sigma * noise, sigmas, noise - clean)

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        # The clean latent's error is sigma times the velocity's, and the SNR is ((1 - sigma) / sigma)^2.
        return torch.minimum((1 - timesteps).square(), gamma * timesteps.square())


class Truncated:
    """An objective that draws only the timesteps in [lowest, highest), in the proportions that it gave them before."""

    def __init__(self, objective: Objective, lowest: float, highest: float) -> None:
        """The objective's timesteps must not depend on the latent's shape."""
        self._objective, self.name = objective, objective.name
        quantiles, nothing = torch.arange(_QUANTILES) / _QUANTILES, torch.zeros(_QUANTILES, 1)
        timesteps = objective(nothing, nothing, quantiles).timesteps
        if len(inside := quantiles[(lowest <= timesteps) & (timesteps < highest)]) < 2:
            raise UsageError(f"The timesteps keys leave none between {lowest:g} and {highest:g}. Change them.")
        self._first, self._last = inside[0], inside[-1]

    def __call__(self, clean: Tensor, noise: Tensor, quantile: Tensor) -> Noised:
        return self._objective(clean, noise, self._first + (self._last - self._first) * quantile)

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        return self._objective.min_snr_weights(timesteps, gamma)


def draw_times(config: TimestepsConfig, quantile: Tensor, *, usual: str, shift: float) -> Tensor:
    """Times in [0, 1], where 1 is noise, that rise with the quantile. The equations are from Esser et al. 2024."""
    match usual if config.distribution == "auto" else config.distribution:
        case "logit_normal":  # eq. 19
            times = torch.sigmoid(config.logit_mean + config.logit_std * torch.special.ndtri(quantile))
        case "mode":  # eq. 20, with 1 - quantile for u
            times = quantile - config.mode_scale * (torch.sin(math.pi / 2 * quantile).square() - quantile)
        case "cosmap":  # eq. 21
            times = 1 - 1 / (torch.tan(math.pi / 2 * quantile) + 1)
        case _:
            times = quantile
    shift, (lowest, highest) = config.shift or shift, config.range
    times = (shift * times / (1 + (shift - 1) * times)).clamp(0, 1)  # eq. 23
    return lowest + (highest - lowest) * times
