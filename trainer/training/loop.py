"""The training loop. There is only this one, for every family and strategy."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer import activity
from trainer.cluster.signals import signals_deferred
from trainer.training.batches import Batch
from trainer.training.callbacks import Callback, EvalContext, StopRequested
from trainer.training.ema import EMA
from trainer.training.metrics import MetricsBuffer, MicroBatchResult
from trainer.training.optimizer import learning_rate
from trainer.training.order import BatchOrder
from trainer.training.plan import RunPlan
from trainer.training.step import ForwardBackward
from trainer.training.stragglers import StragglerDetector


class Stop(NamedTuple):
    """A signal ended the loop, and this step is saved."""

    signal_number: int
    step: int


@dataclass(frozen=True)
class Loop:
    plan: RunPlan
    order: BatchOrder
    forward_backward: ForwardBackward
    ema: EMA
    metrics: MetricsBuffer
    stragglers: StragglerDetector
    context: EvalContext
    callbacks: Sequence[Callback]

    def run(self) -> Stop | None:
        """Train from the plan's start to its last step, or until a signal comes."""
        plan, config, engine, saver = self.plan, self.plan.config, self.context.engine, self.context.saver
        steps = range(plan.start + 1, plan.steps + 1)
        batches = self.context.loader.stream(batch for step in steps for batch in self.order.share(step, plan.mesh))
        training = activity.phase(activity.TRAINING, plan.steps, done=plan.start, uses_step_timeout=True)

        with training as phase, signals_deferred() as stop:
            context = replace(self.context, stop_signal=lambda: engine.group.largest(stop.signal_number))
            for step in steps:
                results = self._accumulate(batches)
                lr = learning_rate(config.optimizer, step, plan.steps)
                self.ema.step = step
                self.metrics.add(step, results, engine.step(lr), lr)
                signal_number = context.stop_signal()
                phase.advance()

                logs = plan.is_due(step, config.train.log_every)
                saves = plan.is_due(step, config.checkpoint.every) or signal_number
                due = [] if signal_number else [callback for callback in self.callbacks if callback.is_due(step)]
                if logs or saves or due:
                    self.metrics.flush(log_it=logs)
                if saves:  # before any callback, which may run out of memory
                    saver.save(step)
                if due:
                    with self.metrics.paused(), suppress(StopRequested):
                        for callback in due:
                            callback.run(step, context)
                    signal_number = context.stop_signal()
                if signal_number:
                    saver.save(step)
                    saver.finish()
                    return Stop(signal_number, step)
                saver.poll()
            saver.finish()
        return None

    def _accumulate(self, batches: Iterator[Batch]) -> list[MicroBatchResult]:
        """Run this rank's micro-batches of one step."""
        results = []
        while True:
            with self.stragglers.on_host(), activity.timed("waiting for data"):
                batch = next(batches)
            results.append(MicroBatchResult(batch.plan, *self.forward_backward.run(batch), batch.timesteps))
            activity.current().advance(0)
            if batch.plan.is_last:
                return results
