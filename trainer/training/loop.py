"""The training loop. There is only this one, for every family and strategy."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer import activity
from trainer.cache.reader import CacheReader
from trainer.cluster.engine import Engine
from trainer.cluster.memory import free_bytes
from trainer.cluster.signals import signals_deferred
from trainer.cluster.team import Team
from trainer.errors import Interrupted
from trainer.families.base import DTYPES, Family
from trainer.report.metrics import MetricsLog
from trainer.text import count
from trainer.training.batches import Batch, Feed, compute_loss
from trainer.training.checkpoints import Checkpoints
from trainer.training.denoiser import load_denoiser, trainable_parameters
from trainer.training.journal import Journal
from trainer.training.optimizer import create_optimizer, learning_rate, optimizer_state, restore_optimizer_state
from trainer.training.order import MicroBatch
from trainer.training.plan import RunPlan
from trainer.training.tuning import bytes_to_train, compiled_blocks

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, plan: RunPlan, family: Family, team: Team, engine: Engine, reader: CacheReader, checkpoints: Checkpoints
    ) -> None:
        self._plan, self._config, self._family = plan, plan.config, family
        self._team, self._engine, self._checkpoints = team, engine, checkpoints
        dtype = DTYPES[self._config.train.precision]
        self._order = plan.batch_order(reader)
        self._feed = Feed(
            reader, self._order, family.objective(), team.device, dtype, pad=bool(self._config.train.compile)
        )
        self._denoiser = load_denoiser(family, self._config, dtype, team.device)
        self._parameters = trainable_parameters(family, self._denoiser)
        self._optimizer = create_optimizer(self._parameters.values(), self._config.optimizer)

    def run(self, metrics: MetricsLog | None, *, must_compile: bool) -> None:
        if self._team.leads:
            self._describe()
        self._choose_gradient_checkpointing()
        with ExitStack() as tuned:
            if self._config.train.compile:
                rehearsals = [partial(self._rehearse, plan) for plan in self._order.rehearsals()]
                tuned.enter_context(compiled_blocks(self._denoiser, rehearsals, required=must_compile))
            self._restore()
            self._engine.prepare(self._denoiser, self._optimizer, partial(self._rehearse, self._order.rehearsals()[0]))
            self._train(metrics)

    def _train(self, metrics: MetricsLog | None) -> None:
        config, steps, done = self._config, self._plan.steps, self._plan.resume_from or 0
        journal = Journal(self._engine, metrics, steps=steps, scales_loss=config.train.precision == "fp16")
        shares = (self._order.share(step, self._team.rank, self._team.size) for step in range(done + 1, steps + 1))
        batches = self._feed.stream(plan for share in shares for plan in share)

        with activity.phase("training", steps, done=done) as phase, signals_deferred() as stop:
            for step in range(done + 1, steps + 1):
                loss, images = self._accumulate(batches)
                lr = learning_rate(config.optimizer, step, steps)
                journal.add(step, loss, self._engine.step(lr), lr, images)
                phase.advance()

                signal_number = self._engine.largest_over_ranks(stop.signal_number)
                logs = step % config.train.log_every == 0 or step == steps
                saves = step % config.checkpoint.every == 0 or step == steps or signal_number
                if logs or saves:
                    journal.review(log_it=logs)
                if saves:
                    self._team.lead(partial(self._save, step))
                if signal_number:
                    raise Interrupted(signal_number, f"Step {step} is saved, and the same command resumes from it.")

    def _accumulate(self, batches: Iterator[Batch]) -> tuple[Tensor, int]:
        """Run this rank's micro-batches of one step. Returns its part of the loss, and the step's size."""
        losses = []
        while True:
            batch = next(batches)
            with self._engine.micro_batch(last=batch.plan.is_last):
                with self._engine.autocast():
                    loss = compute_loss(self._family, self._engine.model, batch)
                self._engine.backward(loss)
            losses.append(loss.detach())
            if batch.plan.is_last:
                return torch.stack(losses).sum(), batch.plan.step_samples

    def _rehearse(self, plan: MicroBatch, model: torch.nn.Module | None = None) -> None:
        """A forward and backward pass that leaves no trace."""
        with self._engine.autocast():
            loss = compute_loss(self._family, model or self._denoiser, self._feed.load(plan))
        loss.backward()
        self._optimizer.zero_grad()

    def _describe(self) -> None:
        order, train, ranks = self._order, self._config.train, self._team.size
        log.info(
            "Training %s (%s, %s) for %s: %s of %s each, %.1f steps an epoch, %s",
            self._family.name,
            self._config.method,
            count(sum(parameter.numel() for parameter in self._parameters.values()), "weight"),
            count(self._plan.steps, "step"),
            count(order.micro_batches_per_step, "micro-batch", "micro-batches"),
            count(order.batch_size, "image"),
            order.micro_batches_per_epoch / order.micro_batches_per_step,
            "compiled" if train.compile else "not compiled",
        )
        if self._plan.resume_from:
            log.info("Resuming from %s", self._checkpoints.at(self._plan.resume_from))
        if short := order.short_micro_batches:
            padded = ", and are padded with weightless copies" if train.compile else ""
            log.info("In each epoch, %d of %d micro-batches are short%s", short, order.micro_batches_per_epoch, padded)
        if idle := -order.micro_batches_per_step % ranks:
            log.warning(
                "%d of %d ranks idle through one pass of each step. For full speed, make train.global_batch_size "
                "a multiple of %d.",
                *(idle, ranks, order.batch_size * ranks),
            )

    def _choose_gradient_checkpointing(self) -> None:
        wanted = self._config.train.gradient_checkpointing
        if wanted == "auto":
            largest = self._order.rehearsals()[0]
            one_sample = replace(self._feed, pad=False).load(largest._replace(samples=largest.samples[:1]))
            free = free_bytes(self._team.device, self._team.ranks_on_this_host)
            with activity.phase("measuring memory"), self._engine.autocast():
                forward = partial(compute_loss, self._family, self._denoiser, one_sample)
                needed = bytes_to_train(self._denoiser, forward, self._order.batch_size)
            if wanted := needed > free:
                log.info(
                    "Gradient checkpointing is on: a step would need %.1f GB, and %.1f GB are free",
                    needed / 1e9,
                    free / 1e9,
                )
        if wanted:
            self._denoiser.enable_gradient_checkpointing()

    @torch.no_grad()
    def _restore(self) -> None:
        if self._plan.resume_from is None:
            return
        with activity.phase("loading the checkpoint"):
            checkpoint = self._checkpoints.open(self._plan.resume_from)
            for name, weight in checkpoint.tensors("weights"):
                self._parameters[name].copy_(weight)
            restore_optimizer_state(self._optimizer, self._parameters, checkpoint.tensors("optimizer"))
            self._engine.restore_loss_scaler(checkpoint.marker.loss_scaler)

    def _save(self, step: int) -> None:
        with activity.phase("saving a checkpoint"):
            groups = {
                "weights": self._parameters.items(),
                "optimizer": optimizer_state(self._optimizer, self._parameters),
            }
            self._checkpoints.save(step, self._plan.provenance, groups, self._engine.loss_scaler_state)
            self._checkpoints.keep_newest(self._config.checkpoint.keep, up_to=step)
        log.info("Saved %s", self._checkpoints.at(step))
