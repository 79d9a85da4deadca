"""An exponential moving average of the trained weights.

It lives in the optimizer's state, so every strategy shards, offloads, saves and restores it as it does Adam's moments.
"""

import torch

from trainer.config.schema import EmaConfig
from trainer.parallel.engines.base import EMA_STATE


class EMA:
    def __init__(self, optimizer: torch.optim.Optimizer, config: EmaConfig) -> None:
        self._decay, self._on_cpu = config.decay or 0.0, config.on_cpu
        self.step = 0
        """The optimizer step that is being taken, counted from 1."""
        if config.decay is not None:
            optimizer.register_step_post_hook(self._update)

    @torch.no_grad()
    def _update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # The decay starts low, or a short run's average would mostly be its start.
        decay = min(self._decay, (1 + self.step) / (10 + self.step))
        share = torch.tensor(1 - decay)
        if optimizer.defaults.get("fused"):
            # It is also called on a gradient that is not finite, and decides on the device to skip it. The average
            # must begin with the first step that is applied, as it does where a skipped step never comes here.
            applied_steps = next(state["step"] for state in optimizer.state.values() if state)
            share = torch.where(applied_steps == 1, 1.0, 1 - decay)
            if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
                share = share * (1 - found_inf)
        share = share.cpu() if self._on_cpu else share
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if state := optimizer.state.get(parameter):
                weight = parameter.detach().to("cpu" if self._on_cpu else parameter.device, torch.float32)
                if EMA_STATE in state:
                    state[EMA_STATE].lerp_(weight, share)
                else:
                    state[EMA_STATE] = weight.clone()
