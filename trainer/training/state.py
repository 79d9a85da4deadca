"""The training state that a checkpoint holds: listing it for a save, and restoring it."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.base import activity
from trainer.checkpoint.files import split_into_files
from trainer.checkpoint.format import Checkpoint, Provenance
from trainer.checkpoint.loading import Loader
from trainer.checkpoint.progress import Health, Progress
from trainer.config import Config, flatten
from trainer.parallel.engines.base import EMA_STATE, Engine
from trainer.parallel.engines.loss_scale import LossScale
from trainer.parallel.shards import Shard, ShardExchange
from trainer.training.batches import TimestepDensity
from trainer.training.optimizer import restore_running_values, running_values
from trainer.training.order import BatchOrder
from trainer.training.plan import RunPlan
from trainer.training.tally import estimate_tally, forgiving_faults

log = logging.getLogger(__name__)

_ARITHMETIC = re.compile(r"train\.(precision|quantise|attention|.*_products|stochastic_rounding)|loss\..*")


@dataclass(frozen=True)
class TrainingState:
    config: Config
    engine: Engine
    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    density: TimestepDensity
    progress: Progress = field(default_factory=Progress)

    @property
    def exchange(self) -> ShardExchange:
        return self.engine.exchange

    def shards(self) -> dict[str, dict[str, Shard]]:
        engine, parameters = self.engine, self.parameters.items()
        return {
            "weights": {name: engine.shard(p) for name, p in parameters},
            "optimizer": {
                f"{name}/{key}": engine.shard(p, key)
                for name, p in parameters
                for key in engine.state_names(p)
                if key != EMA_STATE
            },
            "averaged": {name: shard for name, p in parameters if (shard := self._average(p))},
        }

    def on_rank0(self, group: str) -> dict[str, Tensor]:
        """A group's whole tensors on rank 0's host, and none on the others. Every rank calls this."""
        files = split_into_files(group, self.shards()[group]).values()
        return dict(item for file in files for item in self.exchange.gather({0: file}).items())

    def using_average(self, is_wanted: bool) -> AbstractContextManager[None]:
        """Inside the block, forward passes use the averaged weights, once there are any. Every rank calls this."""
        return self.engine.substituting(self._averages()) if is_wanted else nullcontext()

    def replacing_by_average(self) -> AbstractContextManager[None]:
        """Like `using_average`, but in no more of the device's memory. Only for a step that is saved already."""
        return self.engine.replacing(self._averages())

    @property
    def has_average(self) -> bool:
        return any(map(self._average, self.parameters.values()))

    def values(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.engine.loss_scale.state(),
            "optimizer_groups": running_values(self.optimizer),
            "timestep_density": self.density.bands,
            "tally": self.progress.tally,
            "health": self.progress.health,
        }

    def restore(self, checkpoint: Checkpoint, readers: Sequence[int]) -> None:
        """Load a checkpoint. Only the `readers` need to see it."""
        log.info("Resuming from %s", checkpoint.folder)
        loader = Loader(checkpoint, self.engine.group.control, self.exchange, readers)

        def lengths(full_name: str) -> Sequence[int] | None:
            name, _, key = full_name.partition("/")
            return self.engine.shard_lengths(self.parameters[name], key)

        def weights(group: str) -> Iterator[tuple[nn.Parameter, Tensor]]:
            return ((self.parameters[name], shard) for name, shard in loader.shards(group, lengths))

        def states() -> Iterator[tuple[nn.Parameter, str, Tensor]]:
            for full_name, value in loader.shards("optimizer", lengths):
                name, key = full_name.split("/")
                yield self.parameters[name], key, value
            if self.config.ema.decay is not None:  # one that has just been turned on starts at the weights
                for parameter, value in weights("averaged" if checkpoint.has("averaged") else "weights"):
                    if self.engine.state_names(parameter):
                        yield parameter, EMA_STATE, value

        with activity.phase("loading the checkpoint", len(checkpoint.marker.files)):
            self.engine.restore(weights("weights"), states())
        self.engine.loss_scale.restore(checkpoint.marker.loss_scaler)
        restore_running_values(self.optimizer, checkpoint.marker.optimizer_groups)
        if self.config.timesteps.sampling == "importance":
            self.density.bands = checkpoint.marker.timestep_density

    def resume_progress(self, plan: RunPlan, order: BatchOrder) -> None:
        """Take over the counts of the checkpoint that the plan resumes from, and what its weights' tests showed."""
        marker = plan.resume_from
        if marker is None:
            return
        tally = marker.tally or estimate_tally(order, marker.step)
        has_other_data = marker.provenance.dataset != plan.provenance.dataset
        may_be_mended = has_other_data or changed_arithmetic(marker.provenance, plan.provenance)
        if may_be_mended and marker.step < plan.steps:
            if tally.faulty_steps:  # each has halved fp16's loss scale, which would take thousands of steps to recover
                self.engine.loss_scale.restore(LossScale(self.engine.group.control.device, enabled=True).state())
            tally = forgiving_faults(tally)
        self.progress.tally = tally
        self.progress.health = marker.health or Health()

    def _averages(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        for parameter in self.parameters.values():
            if shard := self._average(parameter):
                yield parameter, shard.read()

    def _average(self, parameter: nn.Parameter) -> Shard | None:
        states = self.engine.state_names(parameter)
        if "z" in states:  # schedule-free trains between its average and z (Defazio et al. 2024, eq. 3)
            weight, z = self.engine.shard(parameter), self.engine.shard(parameter, "z")
            return Shard(weight.layout, lambda: weight.read().lerp(z.read(), 1 - 1 / self.config.optimizer.betas[0]))
        return self.engine.shard(parameter, EMA_STATE) if EMA_STATE in states else None


def changed_arithmetic(then: Provenance, now: Provenance) -> list[str]:
    """The changes to the settings that can make the same weights overflow, or stop overflowing."""
    before, after = flatten(then.config), flatten(now.config)
    return [
        f"{key} has changed from {value} to {after[key]}"
        for key, value in before.items()
        if _ARITHMETIC.fullmatch(key) and key in after and after[key] != value
    ]
