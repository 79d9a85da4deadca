"""The training loop. There is only this one, for every family and strategy."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from trainer import activity
from trainer.training.callbacks import Callback, EvalContext, StopRequested
from trainer.training.data.batches import Batch
from trainer.training.data.order import BatchOrder
from trainer.training.metrics import Diverged, MetricsBuffer, MicroBatchResult, StepResult
from trainer.training.plan import RunPlan
from trainer.training.profiling import StepProfiler
from trainer.training.requests import Requests
from trainer.training.step import ForwardBackward
from trainer.training.stragglers import StragglerDetector
from trainer.training.update.ema import EMA
from trainer.training.update.optimizer import learning_rate
from trainer.training.update.tracking import UpdateTracker


class Stop(NamedTuple):
    """The loop has ended early, and this step is saved."""

    signal_number: int
    """0 if the time limit has ended it."""
    step: int


@dataclass(frozen=True)
class Loop:
    plan: RunPlan
    order: BatchOrder
    forward_backward: ForwardBackward
    ema: EMA
    updates: UpdateTracker
    metrics: MetricsBuffer
    stragglers: StragglerDetector
    profiler: StepProfiler
    context: EvalContext
    callbacks: Sequence[Callback]

    def run(self, requests: Requests) -> Stop | None:
        """Train from the plan's start to its last step, or until asked to stop. The phase must be `TRAINING`."""
        plan, config, engine, saver = self.plan, self.plan.config, self.context.engine, self.context.saver
        steps = range(plan.start + 1, plan.steps + 1)
        batches = self.context.loader.stream(batch for step in steps for batch in self.order.share(step, plan.mesh))

        for step in steps:
            lr, self.ema.step = learning_rate(config.optimizer, step, plan.steps), step
            with self.profiler.around(step):
                results = self._accumulate(batches)
                loss = self.metrics.sum_loss(results)
                with self.updates.updating(step):
                    grad_norm = engine.step(lr)
                    self.metrics.add(StepResult(step, results, loss, grad_norm, lr))
            request = requests.agree(step)
            activity.current().advance()

            logs = plan.is_due(step, config.train.log_every)
            saves = plan.is_due(step, config.checkpoint.every) or request.saves
            due = [] if request.stops else [callback for callback in self.callbacks if callback.is_due(step)]
            if logs or saves or due:
                self._read_metrics()
            if saves:  # before any callback, which may run out of memory
                saver.save(step)
            if due:
                self._run_callbacks(due, step, requests)
                request = requests.agree(step)
            if request.stops:
                saver.save(step)
                saver.finish()
                return Stop(request.signal_number, step)
            saver.poll()
        saver.finish()
        return None

    def _accumulate(self, batches: Iterator[Batch]) -> list[MicroBatchResult]:
        """Run this rank's micro-batches of one step."""
        results = []
        while True:
            with self.stragglers.on_host(), activity.timed("waiting for data"):
                batch = next(batches)
            if self.context.networks.has_dropout:
                torch.manual_seed(self.order.dropout_seed(batch.plan))
            results.append(MicroBatchResult(batch.plan, *self.forward_backward.run(batch), batch.timesteps))
            activity.current().advance(0)
            if batch.plan.is_last:
                return results

    def _read_metrics(self) -> None:
        try:
            self.metrics.flush()
        except Diverged as error:
            self.context.saver.mark_diverged(error.since)
            raise
        finite = self.metrics.last_finite_step
        self.context.saver.confirm(finite + (finite == self.plan.steps))  # no later step will test the last weights

    def _run_callbacks(self, due: Sequence[Callback], step: int, requests: Requests) -> None:
        context = replace(self.context, must_stop=lambda: requests.agree(step).stops)
        with self.metrics.paused(), suppress(StopRequested):
            for callback in due:
                callback.run(step, context)
