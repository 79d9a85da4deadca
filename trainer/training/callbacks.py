"""What the loop knows of the work between two steps. No callback changes the model, and every rank runs each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

from trainer.cache.reader import CacheReader
from trainer.checkpoint.output import Output
from trainer.checkpoint.saving import Saver
from trainer.cluster.control_plane import ControlPlane
from trainer.families import Family
from trainer.model.networks import Networks
from trainer.parallel.engines import Engine
from trainer.report.recorder import Recorder
from trainer.training.data.batches import BatchLoader
from trainer.training.plan import RunPlan
from trainer.training.state import TrainingState

Result = TypeVar("Result")


class StopRequested(Exception):
    """A signal or the time limit has come, and saving cannot wait for the callback to end."""


@dataclass(frozen=True)
class EvalContext:
    """The running loop's parts, for a callback to use."""

    engine: Engine
    networks: Networks
    loader: BatchLoader
    state: TrainingState
    saver: Saver
    recorder: Recorder | None
    """Only rank 0 has one."""
    must_stop: Callable[[], bool] = bool
    """Whether the run has been asked to stop. It is a collective."""

    def infer(self, forward: Callable[[], Result]) -> Result:
        """Run a forward pass through the strategy, without gradients. Sharded ranks must all run the same layers."""
        if self.must_stop():
            raise StopRequested
        # Compiling again for so few forward passes would not pay.
        stance = torch.compiler.set_stance("force_eager") if self.loader.config.train.compile else nullcontext()
        with torch.no_grad(), stance, self.networks.without_dropout(), self.engine.autocast():
            return self.engine.model(forward)


@dataclass
class Callback(ABC):
    plan: RunPlan
    family: Family
    output: Output

    def prepare(self, reader: CacheReader, device: torch.device) -> None:  # noqa: B027
        """Do what needs the device to itself, before the denoiser is loaded."""

    @abstractmethod
    def is_due(self, step: int) -> bool:
        """Whether it runs after this step. Step 0 is before the first."""

    @abstractmethod
    def is_done(self, step: int) -> bool:
        """Whether an earlier attempt has finished it for this step. Only rank 0 asks."""

    @abstractmethod
    def run(self, step: int, context: EvalContext) -> None: ...


def pending_callbacks(callbacks: Sequence[Callback], start: int, control: ControlPlane) -> list[Callback]:
    """The callbacks to run before training goes on: all that are due at step 0, or those that a stop has cut off."""
    due = [callback for callback in callbacks if callback.is_due(start)]
    is_done = control.on_rank0(lambda: [bool(start) and callback.is_done(start) for callback in due], list[bool])
    return [callback for callback, done in zip(due, is_done, strict=True) if not done]
