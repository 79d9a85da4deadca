"""The training loop. There is only this one, for every family and strategy."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trainer import activity
from trainer.cache.manifest import Recipe
from trainer.cache.reader import CacheReader
from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.output import Output
from trainer.checkpoint.saving import Saver
from trainer.cluster.memory import free_bytes
from trainer.cluster.signals import signals_deferred
from trainer.families.base import Family
from trainer.families.lora import Adapter
from trainer.model.activation_checkpointing import enable_activation_checkpointing
from trainer.model.kernels import multiply_in_fp8
from trainer.model.memory.estimate import USABLE_SHARE, estimate_footprint
from trainer.model.memory.tracing import trace_pass
from trainer.model.networks import Networks
from trainer.model.projections import fuse_projections
from trainer.model.quantisation import compress_frozen_layers
from trainer.parallel.engines import Engine
from trainer.report.recorder import Recorder
from trainer.text import count, size
from trainer.training.batches import Batch, BatchLoader
from trainer.training.callbacks import CutShort, EvalContext, Look, Looks, is_due, lacking_looks, looks_at
from trainer.training.captions import LiveCaptions, TrainedCaptions
from trainer.training.ema import EMA
from trainer.training.metrics import MetricsBuffer, Pass
from trainer.training.optimizer import create_optimizer, learning_rate
from trainer.training.order import MicroBatch
from trainer.training.plan import RunPlan
from trainer.training.state import TrainingState
from trainer.training.step import ForwardBackward
from trainer.training.stragglers import StragglerDetector

log = logging.getLogger(__name__)


class Stop(NamedTuple):
    """A signal ended the loop, and this step is saved."""

    signal_number: int
    step: int


class Loop:
    def __init__(
        self, plan: RunPlan, family: Family, engine: Engine, reader: CacheReader, initial: Mapping[str, Adapter]
    ) -> None:
        config, control = plan.config, engine.group.control
        self._plan, self._config, self._family, self._control, self._engine = plan, config, family, control, engine
        self._stragglers = StragglerDetector(control, times_forward=engine.shares.weights == 1)
        self._order = plan.batch_order(reader)
        self._networks = Networks(family, config, plan.provenance.adapters, family.load)
        self._networks.start_from(initial, config.lora.scale)
        self._denoiser = self._networks.denoiser
        self._loader = BatchLoader(
            reader,
            self._order,
            config,
            family.objective(config.timesteps),
            family.stack_text,
            control.device,
            engine.dtype,
            pad=bool(config.train.compile) or config.train.cuda_graphs or engine.needs_equal_batches,
            captions=self._caption_encoder(reader.manifest.marker.recipe),
        )
        self._trained_weights = sum(p.numel() for p in self._networks.trained_parameters().values())
        warm_up_batches = self._order.warm_up_batches(padded=self._loader.pad)
        enable_activation_checkpointing(self._denoiser, self._choose_checkpointing(warm_up_batches[0]))
        self._place()
        self._parameters = self._networks.trained_parameters()
        self._optimizer = create_optimizer(self._parameters, config.optimizer, config.seed)
        self._ema = EMA(self._optimizer, config.ema)
        self._state = TrainingState(config, engine, self._parameters, self._optimizer)
        self._forward_backward = ForwardBackward(
            family, engine, self._networks, self._loader, self._stragglers, warm_up_batches
        )
        self._context = EvalContext(plan, config, family, engine, self._networks, self._loader, self._state)

    def run(
        self, output: Output, saver: Saver, recorder: Recorder | None, looks: Looks, *, must_compile: bool
    ) -> Stop | None:
        if self._control.is_rank0:
            self._describe()
        with self._forward_backward.prepared(self._optimizer, self._trained_weights, must_compile=must_compile):
            if self._plan.resume_from:
                self._state.restore(Checkpoint(output.checkpoints.at(self._plan.start), self._plan.resume_from))
            return self._train(output, saver, recorder, looks)

    def _train(self, output: Output, saver: Saver, recorder: Recorder | None, looks: Looks) -> Stop | None:
        config, steps, done, group = self._config, self._plan.steps, self._plan.start, self._engine.group
        for look in self._control.on_rank0(partial(lacking_looks, self._plan, output), list[Look]):
            looks[look](done, self._context)
        saver.best = recorder.best_step if recorder else None
        scales_loss, ranked = self._engine.loss_scale.enabled, self._order if config.report.html else None
        metrics_buffer = MetricsBuffer(group, self._stragglers, ranked, recorder, steps=steps, scales_loss=scales_loss)
        shares = (
            self._order.share(step, self._control.rank, self._control.size) for step in range(done + 1, steps + 1)
        )
        batches = self._loader.stream(plan for share in shares for plan in share)

        with activity.phase(activity.TRAINING, steps, done=done, is_ordinary=True) as phase, signals_deferred() as stop:
            context = replace(self._context, signal_number=lambda: group.largest(stop.signal_number))
            for step in range(done + 1, steps + 1):
                passes = self._accumulate(batches)
                lr = learning_rate(config.optimizer, step, steps)
                self._ema.step = step
                metrics_buffer.add(step, passes, self._engine.step(lr), lr)
                signal_number = context.signal_number()
                phase.advance()

                logs = is_due(step, config.train.log_every, steps)
                saves = is_due(step, config.checkpoint.every, steps) or signal_number
                due = [] if signal_number else looks_at(step, steps, config)
                if logs or saves or due:
                    metrics_buffer.review(log_it=logs)
                if saves:  # before any look, which may run out of memory
                    self._save(saver, step)
                if due:
                    with metrics_buffer.paused(), suppress(CutShort):
                        for look in due:
                            looks[look](step, context)
                            if look is Look.VALIDATION:
                                self._keep_if_best(saver, step, recorder)
                    signal_number = context.signal_number()
                if signal_number:
                    self._save(saver, step)
                    saver.finish()
                    return Stop(signal_number, step)
                saver.poll()
            saver.finish()
        return None

    def _keep_if_best(self, saver: Saver, step: int, recorder: Recorder | None) -> None:
        saver.finish()  # while the best is still one that has a checkpoint
        saver.best = self._control.on_rank0(lambda: recorder.best_step if recorder else None, int | None)
        if saver.best == step:
            self._save(saver, step)

    def _save(self, saver: Saver, step: int) -> None:
        if saver.latest < step:
            saver.save(step, self._state.tensors(), **self._state.values())

    def _accumulate(self, batches: Iterator[Batch]) -> list[Pass]:
        """Run this rank's micro-batches of one step."""
        passes = []
        while True:
            with self._stragglers.on_host(), activity.timed("waiting for data"):
                batch = next(batches)
            passes.append(Pass(batch.plan, *self._forward_backward.run(batch), batch.timesteps))
            activity.current().advance(0)
            if batch.plan.is_last:
                return passes

    def _place(self) -> None:
        train, engine, blocks = self._config.train, self._engine, self._family.repeated_blocks(self._denoiser)
        with activity.phase(f"loading {self._family.denoiser}"):
            compress_frozen_layers(blocks, train, self._control.device, engine.dtype)
            engine.place(self._networks, self._family.blocks(self._denoiser))
        if train.fp8_products:
            multiply_in_fp8(blocks)
        if not engine.gathers_by_layer:
            fuse_projections(self._networks, engine.dtype)

    def _caption_encoder(self, recipe: Recipe) -> LiveCaptions | TrainedCaptions | None:
        if encoders := self._networks.text_encoders:
            return TrainedCaptions(self._family, encoders, drops=self._config.captions.dropout > 0)
        if not recipe.holds_captions:
            return LiveCaptions(self._family, recipe.encoders.precisions, self._control.device)
        return None

    def _describe(self) -> None:
        order, train, ranks = self._order, self._config.train, self._control.size
        log.info(
            "Training %s (%s, %s) for %s: %s of %s each, %.1f steps an epoch, %s",
            self._family.name,
            self._config.trained_kind,
            count(self._trained_weights, "weight"),
            count(self._plan.steps, "step"),
            count(order.micro_batches_per_step, "micro-batch", "micro-batches"),
            count(order.batch_size, "image"),
            order.micro_batches_per_epoch / order.micro_batches_per_step,
            "compiled" if train.compile else "not compiled",
        )
        if held_out := len(self._plan.held_out):
            log.info("Holding %s out for validation", count(held_out, "sample"))
        if short := order.short_micro_batches:
            padded = ", and are padded with weightless copies" if self._loader.pad else ""
            log.info("In each epoch, %d of %d micro-batches are short%s", short, order.micro_batches_per_epoch, padded)
        if idle := -order.micro_batches_per_step % ranks:
            log.warning(
                "%d of %d ranks idle through one pass of each step. For full speed, make train.global_batch_size "
                "a multiple of %d.",
                *(idle, ranks, order.batch_size * ranks),
            )

    def _choose_checkpointing(self, largest: MicroBatch) -> float:
        config, control = self._config, self._control
        if (asked := config.train.gradient_checkpointing) != "auto":
            return float(asked)
        latent = self._loader.load(largest).noisy.shape[1:]
        trace = trace_pass(
            config, self._family, self._plan.provenance.adapters, latent, on_gpu=control.device.type == "cuda"
        )
        # The same on all ranks, since sharded ones must run the same passes.
        free = min(control.all_gather(free_bytes(control.device, control.ranks_on_this_host), int))
        room = USABLE_SHARE * free + trace.text_encoder_bytes  # which are loaded already
        footprint = estimate_footprint(trace, config, self._engine.shares, control.size, room)
        if footprint.checkpointing:
            log.info(
                "Gradient checkpointing is on in %.0f%% of the blocks. A step then needs about %s, and %s are free.",
                *(100 * footprint.checkpointing, size(footprint.peak_bytes), size(free)),
            )
        return footprint.checkpointing
