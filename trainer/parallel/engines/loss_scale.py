"""fp16's dynamic loss scale (Micikevicius et al. 2018), the same under every strategy and kept on the device."""

from typing import Any

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000


class LossScale:
    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self.enabled = enabled
        self.value = torch.tensor(_FIRST_SCALE if enabled else 1.0, device=device)
        self._good_steps = torch.tensor(0, device=device)

    def update(self, is_finite: Tensor) -> None:
        if self.enabled:
            good_steps = torch.where(is_finite, self._good_steps + 1, 0)
            self.value *= torch.where(is_finite, 1 + (good_steps == _STEPS_TO_DOUBLE), 0.5)
            self._good_steps.copy_(good_steps % _STEPS_TO_DOUBLE)

    def state(self) -> dict[str, Any] | None:
        return {"scale": self.value.item(), "good_steps": self._good_steps.item()} if self.enabled else None

    def restore(self, state: dict[str, Any] | None) -> None:
        if self.enabled and state:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])
