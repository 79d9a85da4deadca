"""What the flow-matching transformers share."""

import math
from functools import cached_property
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

from trainer.config.schema import TimestepsConfig
from trainer.errors import UsageError
from trainer.families.base import Family
from trainer.families.objectives import Flow, Objective

# Training has no second pass to guide with. At 1 a distilled model is closest to a plain one, and so changes least.
_TRAINING_GUIDANCE = 1.0


class FlowFamily(Family):
    denoiser = "transformer"
    patch_size = 2
    default_tokens = 512

    def check_config(self) -> None:
        super().check_config()
        if self._config.prediction_type not in ("auto", "flow"):
            raise UsageError(f"model.prediction_type is {self._config.prediction_type}, but {self.name} predicts flow.")
        if self._config.zero_terminal_snr:
            raise UsageError(f"model.zero_terminal_snr is not for {self.name}, which ends in pure noise already.")

    def objective(self, timesteps: TimestepsConfig) -> Objective:
        scheduler = self._scheduler

        def shift_at(height: int, width: int) -> float:
            if not scheduler.use_dynamic_shifting:
                return float(scheduler.shift)
            mu = self._mu(tokens=height * width // self.patch_size**2)
            return math.exp(mu) if scheduler.time_shift_type == "exponential" else mu

        return Flow(shift_at, timesteps)

    @cached_property
    def _scheduler(self) -> Any:
        config = self.files.config("scheduler")
        # The multistep solvers keep the shift under another name.
        shift = config.get("flow_shift", 1.0) if config.get("use_flow_sigmas") else config.get("shift", 1.0)
        return FlowMatchEulerDiscreteScheduler.from_config(config | {"shift": shift}).config

    def _mu(self, tokens: int) -> float:
        """On the line through the scheduler's two points."""
        at = self._scheduler
        along = (tokens - at.base_image_seq_len) / (at.max_image_seq_len - at.base_image_seq_len)
        return float(at.base_shift + along * (at.max_shift - at.base_shift))

    def _guidance(self, sigmas: Tensor) -> Tensor | None:
        guidance = _TRAINING_GUIDANCE if self._config.guidance is None else self._config.guidance
        return torch.full_like(sigmas, guidance) if self.embeds_guidance else None


def pack(latents: Tensor) -> Tensor:
    """A token for each patch of 2 x 2, row by row."""
    return nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    return nn.functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)


def positions(*lengths: int, device: torch.device) -> Tensor:
    """The coordinates of every point of a grid, one row each."""
    return torch.cartesian_prod(*(torch.arange(length, device=device) for length in lengths))


def count_chat_tokens(tokenizer: Any, caption: str, *, thinking: bool) -> int:
    chat = [{"role": "user", "content": caption}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    return len(tokenizer(text, verbose=False).input_ids)
