"""The training state that a checkpoint holds: gathering it for a save, and restoring it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer import activity
from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.saving import NamedTensors
from trainer.config import Config
from trainer.parallel.engines.base import EMA_STATE, Engine
from trainer.training.data.density import TimestepDensity
from trainer.training.update.optimizer import restore_running_values, running_values

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingState:
    config: Config
    engine: Engine
    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    density: TimestepDensity

    def tensors(self) -> dict[str, NamedTensors]:
        engine, parameters = self.engine, self.parameters.items()
        return {
            "weights": ((name, engine.full_tensor(p)) for name, p in parameters),
            "optimizer": (
                (f"{name}/{key}", engine.full_tensor(p, key))
                for name, p in parameters
                for key in engine.state_names(p)
                if key != EMA_STATE
            ),
            "averaged": self._averaged(),
        }

    def using_average(self, is_wanted: bool) -> AbstractContextManager[None]:
        """Inside the block, forward passes use the averaged weights, once there are any. Every rank calls this."""
        averaged = ((self.parameters[name], weight) for name, weight in self._averaged())
        return self.engine.substituting(averaged) if is_wanted else nullcontext()

    def values(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.engine.loss_scale.state(),
            "optimizer_groups": running_values(self.optimizer),
            "timestep_density": self.density.bands,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. Only rank 0 reads it, so no other host needs to see it."""
        log.info("Resuming from %s", checkpoint.folder)
        read = partial(checkpoint.tensors, relay=self.engine.group.broadcast_bytes)

        def states() -> Iterator[tuple[nn.Parameter, str, Tensor]]:
            for full_name, value in read("optimizer"):
                name, key = full_name.split("/")
                yield self.parameters[name], key, value
            if self.config.ema.decay is not None:  # one that has just been turned on starts at the weights
                for name, value in read("averaged" if checkpoint.has("averaged") else "weights"):
                    if self.engine.state_names(self.parameters[name]):
                        yield self.parameters[name], EMA_STATE, value

        with activity.phase("loading the checkpoint", len(checkpoint.marker.files)):
            self.engine.restore(((self.parameters[name], weight) for name, weight in read("weights")), states())
        self.engine.loss_scale.restore(checkpoint.marker.loss_scaler)
        restore_running_values(self.optimizer, checkpoint.marker.optimizer_groups)
        if self.config.timesteps.sampling == "importance":
            self.density.bands = checkpoint.marker.timestep_density

    def _averaged(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            states = self.engine.state_names(parameter)
            if EMA_STATE in states:
                yield name, self.engine.full_tensor(parameter, EMA_STATE)
            elif "z" in states:  # schedule-free trains between its average and z (Defazio et al. 2024, eq. 3)
                weight, z = self.engine.full_tensor(parameter), self.engine.full_tensor(parameter, "z")
                yield name, weight.lerp(z, 1 - 1 / self.config.optimizer.betas[0])
