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
from trainer.checkpoint.scores import VALIDATION
from trainer.checkpoint.selection import adapters_in
from trainer.config import Config
from trainer.digests import digest_values
from trainer.export.lora import COMFY_FILE, export_lora
from trainer.families import Family
from trainer.model.networks import Networks
from trainer.model.trained import Trained
from trainer.parallel.engines import Engine
from trainer.report.history import SAMPLES
from trainer.report.recorder import Recorder
from trainer.storage.json_lines import read_lines
from trainer.training.batches import Batch, BatchLoader, compute_loss
from trainer.training.held_out import FixedOrder
from trainer.training.losses import make_loss_fn
from trainer.training.plan import RunPlan
from trainer.training.state import TrainingState

Result = TypeVar("Result")


class CutShort(Exception):
    """A signal has come, and saving cannot wait for the look to end."""


@dataclass(frozen=True)
class EvalContext:
    plan: RunPlan
    config: Config
    family: Family
    engine: Engine
    networks: Networks
    loader: BatchLoader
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


Looks = Mapping[Look, Callable[[int, EvalContext], None]]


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


def validate(recorder: Recorder | None, step: int, context: EvalContext) -> None:
    plan, config, group = context.plan, context.config, context.engine.group
    order = FixedOrder(plan.held_out, context.loader.reader.shapes, config)
    loader, share = replace(context.loader, order=order, pad=False), order.share(group.control.rank, group.control.size)
    total = torch.zeros((), device=group.control.device)

    def losses_of(batch: Batch) -> torch.Tensor:
        return compute_loss(
            context.family, context.networks.denoiser, loader.completed(batch), make_loss_fn(config.loss)
        )

    with activity.phase("validating", len(share)) as phase:
        for batch in loader.stream(share):
            total += (context.ask(partial(losses_of, batch)) * batch.weights).sum()
            phase.advance()
        loss = group.sum(total).item()
        if recorder:
            keys: Any = {"seed": True, "loss": True, "timesteps": True, "validation": {"levels"}}
            test = digest_values(plan.provenance.dataset, plan.held_out, config.model_dump(include=keys))
            recorder.validation(step, loss, test)


def snapshot(output: Output, step: int, context: EvalContext) -> None:
    config, family, groups = context.config, context.family, context.state.tensors()
    with activity.phase("exporting"):
        averaged = [(name, t.cpu()) for name, t in groups["averaged"]] if config.export.averaged else []
        weights = averaged or [(name, t.cpu()) for name, t in groups["weights"]]

        def write() -> None:
            trained = Trained(step, adapters_in(weights, family, context.plan.provenance))
            export_lora(config, family, trained, output.snapshot(step))

        context.engine.group.control.on_rank0(write)
