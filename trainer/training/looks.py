"""Looking at the model between two steps. Nothing here changes it, and every rank makes every call."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import torch

from trainer import activity
from trainer.cluster.engines import Engine
from trainer.config import Config
from trainer.digests import digest_values
from trainer.export.lora import COMFY_FILE, export_lora
from trainer.export.trained import Trained
from trainer.families import Family
from trainer.report.recorder import Recorder
from trainer.storage import Location
from trainer.training.batches import Batch, Feed, compute_loss
from trainer.training.choosing import adapters_in
from trainer.training.held_out import FixedOrder
from trainer.training.networks import Networks
from trainer.training.plan import RunPlan
from trainer.training.state import TrainingState

Result = TypeVar("Result")


class CutShort(Exception):
    """A signal has come, and saving cannot wait for the look to end."""


@dataclass(frozen=True)
class Trainee:
    plan: RunPlan
    config: Config
    family: Family
    engine: Engine
    networks: Networks
    feed: Feed
    state: TrainingState
    signal_number: Callable[[], int] = int
    """Of one that any rank has received, or 0."""

    def ask(self, work: Callable[[], Result]) -> Result:
        """One pass without gradients. Sharded ranks must all run the same layers in it."""
        if self.signal_number():
            raise CutShort
        # Compiling again for so few passes would not pay.
        stance = torch.compiler.set_stance("force_eager") if self.config.train.compile else nullcontext()
        with torch.no_grad(), stance, self.engine.autocast():
            return self.engine.model(work)


class Look(Protocol):
    def is_due(self, step: int) -> bool: ...

    def is_lacking(self, step: int) -> bool:
        """Asked on rank 0 alone, about the step that a run starts from."""

    def take(self, step: int, trainee: Trainee) -> None: ...


def is_due(step: int, every: int | None, steps: int) -> bool:
    return every is not None and (step % every == 0 or step == steps)


class Validation:
    def __init__(self, plan: RunPlan, recorder: Recorder | None) -> None:
        self._plan, self._recorder, config = plan, recorder, plan.config
        self._every = config.validation.every or config.checkpoint.every if plan.held_out else None
        settings = config.model_dump(include={"seed": True, "loss": True, "timesteps": True, "validation": {"levels"}})
        self._test = digest_values(plan.provenance.dataset, plan.held_out, settings)

    def is_due(self, step: int) -> bool:
        return is_due(step, self._every, self._plan.steps)

    def is_lacking(self, step: int) -> bool:
        return not (self._recorder and self._recorder.history.validations.has(step))

    def take(self, step: int, trainee: Trainee) -> None:
        group, family, config = trainee.engine.group, trainee.family, trainee.config
        order = FixedOrder(self._plan.held_out, trainee.feed.reader.shapes, config)
        feed, plans = replace(trainee.feed, order=order, pad=False), order.share(group.team.rank, group.team.size)
        total = torch.zeros((), device=group.team.device)

        def losses_of(batch: Batch) -> torch.Tensor:
            return compute_loss(family, trainee.networks.denoiser, feed.completed(batch), config.loss)

        with activity.phase("validating", len(plans)) as phase:
            for batch in feed.stream(plans):
                total += (trainee.ask(partial(losses_of, batch)) * batch.weights).sum()
                phase.advance()
            loss = group.sum(total).item()
            if self._recorder:
                self._recorder.validation(step, loss, self._test)


class Snapshots:
    def __init__(self, every: int | None, folder: Location) -> None:
        self._every, self._folder = every, folder

    def is_due(self, step: int) -> bool:
        return self._every is not None and step > 0 and step % self._every == 0

    def is_lacking(self, step: int) -> bool:
        return not (self._folder / f"step-{step}" / COMFY_FILE).info()

    def take(self, step: int, trainee: Trainee) -> None:
        config, family, groups = trainee.config, trainee.family, trainee.state.tensors()
        with activity.phase("exporting"):
            averaged = [(name, t.cpu()) for name, t in groups["averaged"]] if config.export.averaged else []
            weights = averaged or [(name, t.cpu()) for name, t in groups["weights"]]

            def write() -> None:
                trained = Trained(step, adapters_in(weights, family, trainee.plan.provenance))
                export_lora(config, family, trained, self._folder / f"step-{step}")

            trainee.engine.group.team.lead(write)
