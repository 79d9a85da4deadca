"""The training loop. There is only this one, for every family and strategy."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from trainer.base import activity
from trainer.training.callbacks import Callback, EvalContext, StopRequested
from trainer.training.data.batches import Batch
from trainer.training.data.order import BatchOrder
from trainer.training.health import HealthCheck
from trainer.training.metrics import MetricsBuffer, MicroBatchResult, Reading, StepResult
from trainer.training.plan import RunPlan
from trainer.training.profiling import StepProfiler
from trainer.training.requests import Requests
from trainer.training.step import ForwardBackward
from trainer.training.stragglers import StragglerDetector
from trainer.training.tally import points_at_weights, skips_too_many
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
    health: HealthCheck
    stragglers: StragglerDetector
    profiler: StepProfiler
    context: EvalContext
    callbacks: Sequence[Callback]

    def run(self, requests: Requests) -> Stop | None:
        """Train from the plan's start to its last step, or until asked to stop. The phase must be `TRAINING`."""
        plan, config, engine, saver = self.plan, self.plan.config, self.context.engine, self.context.saver
        saver.signals = requests.signals
        steps = range(plan.start + 1, plan.steps + 1)
        batches = self.context.loader.stream(batch for step in steps for batch in self.order.share(step, plan.mesh))

        for step in steps:
            lr = learning_rate(config.optimizer, step, plan.steps)
            self.ema.step = step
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
                reading = self.metrics.flush()
                self.health.confirm(reading.last_applied_step)
                if saves:  # before a test or a callback, which may run out of memory
                    saver.save(step)
                if not request.stops:
                    self._check(step, reading)
            if due:
                self._run_callbacks(due, step, requests)
                request = requests.agree(step)
            if request.stops:  # there may be no time for a test, so the next start makes it
                saver.save(step)
                saver.settle(self.context.state.progress.health)
                saver.finish()
                return Stop(request.signal_number, step)
            if saver.latest > self.health.tested_step:  # a callback has saved the best step so far
                self._test_weights(step)
            saver.poll()

        self.metrics.stop_if_skipping()
        saver.mark_finished(plan.steps)
        return None

    def _check(self, step: int, reading: Reading) -> None:
        """Stop the run if its weights have diverged, or if too many of its steps change nothing."""
        saver = self.context.saver
        tally = self.context.state.progress.tally
        # A run that has stopped for its faults may be started again, and then goes on until the next one or its end.
        must_stop = (reading.has_faulty_steps or step == self.plan.steps) and skips_too_many(tally, self.plan.steps)
        if must_stop and points_at_weights(tally):
            self.health.blame_weights(step, tally.faulty_in_a_row)
        if must_stop:
            saver.save(step)
        if saver.latest == step or reading.has_faulty_steps or self.health.is_alarming(reading.mean_loss):
            self._test_weights(step)
        if must_stop:
            saver.finish()
            self.metrics.stop_if_skipping()

    def _test_weights(self, step: int) -> None:
        with self.metrics.paused():
            self.health.check(step)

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

    def _run_callbacks(self, due: Sequence[Callback], step: int, requests: Requests) -> None:
        context = replace(self.context, must_stop=lambda: requests.agree(step).stops)
        with self.metrics.paused(), suppress(StopRequested):
            for callback in due:
                callback.run(step, context)
