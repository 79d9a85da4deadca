"""The training loop. There is only this one, for every family and strategy."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainer import activity
from trainer.cache.reader import CacheReader
from trainer.cluster.engines import Engine
from trainer.cluster.memory import free_bytes
from trainer.cluster.signals import signals_deferred
from trainer.cluster.team import Team
from trainer.families.base import Family
from trainer.families.lora import Lora
from trainer.report.metrics import MetricsLog
from trainer.text import count
from trainer.training.averaging import Average
from trainer.training.batches import Batch, Feed, compute_loss
from trainer.training.captions import LiveCaptions
from trainer.training.checkpoints import Checkpoint, Checkpoints
from trainer.training.denoiser import make_trainable, start_from, trainable_parameters
from trainer.training.footprint import estimate_footprint
from trainer.training.journal import Journal
from trainer.training.optimizer import create_optimizer, learning_rate
from trainer.training.order import MicroBatch
from trainer.training.pace import Pace
from trainer.training.plan import RunPlan
from trainer.training.saving import Saver
from trainer.training.state import TrainingState
from trainer.training.tuning import compiled_blocks, rehearsal_texts

log = logging.getLogger(__name__)


class Stop(NamedTuple):
    """A signal ended the loop, and this step is saved."""

    signal_number: int
    step: int


class Loop:
    def __init__(
        self, plan: RunPlan, family: Family, team: Team, engine: Engine, reader: CacheReader, initial: Lora
    ) -> None:
        self._plan, self._config, self._family = plan, plan.config, family
        self._team, self._engine = team, engine
        self._pace = Pace(team, times_forward=engine.shares.weights == 1)
        self._order = plan.batch_order(reader)
        config, recipe = self._config, reader.manifest.marker.recipe
        self._feed = Feed(
            reader,
            self._order,
            config,
            family.objective(config.timesteps),
            family.stack_text,
            team.device,
            engine.dtype,
            pad=bool(config.train.compile),
            captions=None if recipe.holds_captions else LiveCaptions(family, recipe.encoders.precisions, team.device),
        )
        self._denoiser = make_trainable(family.load(family.denoiser), family, config, plan.provenance.adapters)
        if initial:
            start_from(self._denoiser, initial, config.lora.scale)
        self._trained_weights = sum(p.numel() for p in self._denoiser.parameters() if p.requires_grad)
        with activity.phase(f"loading {family.denoiser}"):
            engine.place(self._denoiser, family.blocks(self._denoiser))
        self._parameters = trainable_parameters(family, self._denoiser)
        self._optimizer = create_optimizer(self._parameters, config.optimizer)
        self._average = Average(self._optimizer, config.ema)
        self._state = TrainingState(config, engine, self._parameters, self._optimizer)

    def run(
        self, checkpoints: Checkpoints, saver: Saver, metrics: MetricsLog | None, *, must_compile: bool
    ) -> Stop | None:
        if self._team.leads:
            self._describe()
        rehearsals = self._order.rehearsals()
        self._choose_gradient_checkpointing(rehearsals[0])
        with ExitStack() as tuned:
            if self._config.train.compile:
                blocks = self._family.repeated_blocks(self._denoiser)
                warm_ups = [partial(self._warm_up, plan) for plan in rehearsals]
                # A sharded pass that has failed halfway leaves the ranks at different collectives.
                required = must_compile or self._engine.shares.weights < 1
                tuned.enter_context(
                    compiled_blocks(blocks, warm_ups, required=required, text_varies=self._family.trims_text)
                )
            with activity.phase("preparing the optimizer"):
                self._engine.prepare(self._optimizer, lambda: self._loss(self._feed.load(rehearsals[0])))
            if self._plan.resume_from:
                self._state.restore(Checkpoint(checkpoints.at(self._plan.start), self._plan.resume_from))
            return self._train(saver, metrics)

    def _train(self, saver: Saver, metrics: MetricsLog | None) -> Stop | None:
        config, steps, done, group = self._config, self._plan.steps, self._plan.start, self._engine.group
        journal = Journal(group, self._pace, metrics, steps=steps, scales_loss=self._engine.loss_scale.enabled)
        shares = (self._order.share(step, self._team.rank, self._team.size) for step in range(done + 1, steps + 1))
        batches = self._feed.stream(plan for share in shares for plan in share)

        with activity.phase(activity.TRAINING, steps, done=done, is_ordinary=True) as phase, signals_deferred() as stop:
            for step in range(done + 1, steps + 1):
                loss, images = self._accumulate(batches)
                lr = learning_rate(config.optimizer, step, steps)
                self._average.step = step
                journal.add(step, loss, self._engine.step(lr), lr, images)
                signal_number = group.largest(stop.signal_number)
                phase.advance()

                logs = step % config.train.log_every == 0 or step == steps
                saves = step % config.checkpoint.every == 0 or step == steps or signal_number
                if logs or saves:
                    journal.review(log_it=logs)
                if saves:
                    saver.save(step, self._state.tensors(), **self._state.values())
                if signal_number:
                    saver.finish()
                    return Stop(signal_number, step)
                saver.poll()
            saver.finish()
        return None

    def _accumulate(self, batches: Iterator[Batch]) -> tuple[Tensor, int]:
        """Run this rank's micro-batches of one step. Returns its part of the loss, and the step's size."""
        losses = []
        while True:
            with self._pace.on_host():
                batch = next(batches)
            with self._engine.micro_batch(last=batch.plan.is_last):
                with self._pace.forward(0 if batch.plan.is_filler else len(batch.plan.samples)):
                    loss = self._loss(batch)
                self._engine.backward(loss)
            losses.append(loss.detach())
            activity.current().advance(0)
            if batch.plan.is_last:
                return torch.stack(losses).sum(), batch.plan.step_samples

    def _loss(self, batch: Batch) -> Tensor:
        with self._engine.autocast():
            return compute_loss(self._family, self._engine.model, batch, self._config.loss)

    def _warm_up(self, plan: MicroBatch) -> None:
        """Forward and backward passes that leave no trace."""
        batch = self._feed.load(plan)
        for text in rehearsal_texts(batch.text) if self._family.trims_text else [batch.text]:
            self._loss(batch._replace(text=text)).backward()
        self._optimizer.zero_grad()

    def _describe(self) -> None:
        order, train, ranks = self._order, self._config.train, self._team.size
        log.info(
            "Training %s (%s, %s) for %s: %s of %s each, %.1f steps an epoch, %s",
            self._family.name,
            self._config.method,
            count(self._trained_weights, "weight"),
            count(self._plan.steps, "step"),
            count(order.micro_batches_per_step, "micro-batch", "micro-batches"),
            count(order.batch_size, "image"),
            order.micro_batches_per_epoch / order.micro_batches_per_step,
            "compiled" if train.compile else "not compiled",
        )
        if short := order.short_micro_batches:
            padded = ", and are padded with weightless copies" if train.compile else ""
            log.info("In each epoch, %d of %d micro-batches are short%s", short, order.micro_batches_per_epoch, padded)
        if idle := -order.micro_batches_per_step % ranks:
            log.warning(
                "%d of %d ranks idle through one pass of each step. For full speed, make train.global_batch_size "
                "a multiple of %d.",
                *(idle, ranks, order.batch_size * ranks),
            )

    def _choose_gradient_checkpointing(self, largest: MicroBatch) -> None:
        wanted = self._config.train.gradient_checkpointing
        if wanted == "auto":
            batch, shares = self._feed.load(largest), self._engine.shares
            size = estimate_footprint(self._config, self._family, self._plan.provenance.adapters, batch.noisy.shape[1:])
            needed = (
                size.activation_bytes + size.gradient_bytes * shares.gradients + size.optimizer_bytes * shares.optimizer
            )
            # The same on all ranks, since sharded ones must run the same passes.
            free = min(self._team.poll(free_bytes(self._team.device, self._team.ranks_on_this_host), int))
            if wanted := needed > free:
                log.info(
                    "Gradient checkpointing is on: a step would need %.1f GB, and %.1f GB are free",
                    needed / 1e9,
                    free / 1e9,
                )
        if wanted:
            self._denoiser.enable_gradient_checkpointing()
