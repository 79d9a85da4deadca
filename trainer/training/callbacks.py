"""Looking at the model between two steps. Nothing here changes it, and every rank makes every call."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import torch

from trainer import activity
from trainer.checkpoint.output import Output
from trainer.checkpoint.selection import adapters_in
from trainer.config import Config
from trainer.digests import digest_values
from trainer.export.lora import COMFY_FILE, export_lora
from trainer.families import Family
from trainer.model.networks import Networks
from trainer.model.trained import Trained
from trainer.parallel.engines import Engine
from trainer.report.history import SAMPLES, VALIDATION
from trainer.report.recorder import Recorder
from trainer.storage.json_lines import read_lines
from trainer.training.batches import Batch, Feed, compute_loss
from trainer.training.held_out import FixedOrder
from trainer.training.losses import measure_of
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


class Look(Enum):
    VALIDATION = auto()
    SNAPSHOT = auto()
    SAMPLES = auto()


Looks = Mapping[Look, Callable[[int, Trainee], None]]


def is_due(step: int, every: int | None, steps: int) -> bool:
    return every is not None and (step % every == 0 or step == steps)


def looks_at(step: int, steps: int, config: Config) -> list[Look]:
    validation, snapshots = config.validation, config.export.every
    due = {
        Look.VALIDATION: validation.split and is_due(step, validation.every or config.checkpoint.every, steps),
        Look.SNAPSHOT: step and snapshots and step % snapshots == 0,
        Look.SAMPLES: is_due(step, config.sample.every, steps),
    }
    return [look for look in Look if due[look]]


def lacking_looks(plan: RunPlan, output: Output) -> list[Look]:
    """At the step that the run starts from: all of step 0, or those that a stop has cut off."""
    step = plan.start

    def is_there(look: Look) -> bool:
        if look is Look.SNAPSHOT:
            return bool((output.snapshot(step) / COMFY_FILE).info())
        lines = read_lines(output.root / (VALIDATION if look is Look.VALIDATION else SAMPLES))
        return any(line["step"] == step for line in lines)

    return [look for look in looks_at(step, plan.steps, plan.config) if not (step and is_there(look))]


def validate(recorder: Recorder | None, step: int, trainee: Trainee) -> None:
    plan, config, group = trainee.plan, trainee.config, trainee.engine.group
    order = FixedOrder(plan.held_out, trainee.feed.reader.shapes, config)
    feed, share = replace(trainee.feed, order=order, pad=False), order.share(group.team.rank, group.team.size)
    total = torch.zeros((), device=group.team.device)

    def losses_of(batch: Batch) -> torch.Tensor:
        return compute_loss(trainee.family, trainee.networks.denoiser, feed.completed(batch), measure_of(config.loss))

    with activity.phase("validating", len(share)) as phase:
        for batch in feed.stream(share):
            total += (trainee.ask(partial(losses_of, batch)) * batch.weights).sum()
            phase.advance()
        loss = group.sum(total).item()
        if recorder:
            keys: Any = {"seed": True, "loss": True, "timesteps": True, "validation": {"levels"}}
            test = digest_values(plan.provenance.dataset, plan.held_out, config.model_dump(include=keys))
            recorder.validation(step, loss, test)


def snapshot(output: Output, step: int, trainee: Trainee) -> None:
    config, family, groups = trainee.config, trainee.family, trainee.state.tensors()
    with activity.phase("exporting"):
        averaged = [(name, t.cpu()) for name, t in groups["averaged"]] if config.export.averaged else []
        weights = averaged or [(name, t.cpu()) for name, t in groups["weights"]]

        def write() -> None:
            trained = Trained(step, adapters_in(weights, family, trainee.plan.provenance))
            export_lora(config, family, trained, output.snapshot(step))

        trainee.engine.group.team.lead(write)
