"""The loss on the held-out samples, at fixed timesteps and noise."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.base import activity
from trainer.cache.reader import VariantDraw
from trainer.checkpoint.scores import SCORE_FIELDS, VALIDATION_LOG
from trainer.config import Config
from trainer.parallel.mesh import Mesh
from trainer.storage.json_lines import read_lines
from trainer.training.callbacks import Callback, EvalContext
from trainer.training.data.batches import Batch, compute_loss
from trainer.training.data.order import MicroBatch, share_of
from trainer.training.losses import make_loss_fn


class ValidationCallback(Callback):
    def is_due(self, step: int) -> bool:
        return self.plan.is_due(step, self.plan.config.validation.every or self.plan.config.checkpoint.every)

    def is_done(self, step: int) -> bool:
        return any(line["step"] == step for line in read_lines(self.output.root / VALIDATION_LOG, SCORE_FIELDS))

    def run(self, step: int, context: EvalContext) -> None:
        plan, config, group = self.plan, self.plan.config, context.engine.group
        order = FixedOrder(plan.held_out, context.loader.reader.buckets, config)
        loader, share = context.loader.in_order(order, pad=False), order.share(plan.mesh)
        total, loss_fn = torch.zeros((), device=group.control.device), make_loss_fn(config.loss)

        def losses_of(batch: Batch) -> torch.Tensor:
            return compute_loss(self.family, context.networks.models, loader.with_trained_text(batch), loss_fn)

        with activity.phase("validating", len(share)) as phase, context.state.using_average(config.validation.averaged):
            for batch in loader.stream(share):
                total += (context.infer(partial(losses_of, batch)) * batch.weights).sum()
                phase.advance()
            loss = group.sum_over_samples(total).item()
        score = {"step": step, "loss": loss if math.isfinite(loss) else None, "test": plan.validation_test}
        context.saver.add_score(score)
        if context.recorder:
            context.recorder.validation(score)


class FixedOrder:
    """Each held-out sample, with its first view and caption, at evenly spaced timesteps and with fixed noise."""

    def __init__(self, held_out: list[int], buckets: NDArray[np.int32], config: Config) -> None:
        self.batch_size, self._seed, levels = config.train.batch_size, config.seed, config.validation.levels
        by_bucket: dict[int, list[tuple[int, int, float]]] = {}
        for number, sample in enumerate(held_out):
            trials = [(sample, number * levels + level, (level + 0.5) / levels) for level in range(levels)]
            by_bucket.setdefault(buckets[sample], []).extend(trials)
        size = self.batch_size
        self._batches = [own[at : at + size] for own in by_bucket.values() for at in range(0, len(own), size)]

    def share(self, mesh: Mesh) -> list[MicroBatch]:
        return share_of([[sample for sample, *_ in batch] for batch in self._batches], 0, self.batch_size, mesh)

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        batch = self._batches[slot // self.batch_size % len(self._batches)]  # fillers and padding lie past the ends
        _, trial, quantile = batch[slot % self.batch_size % len(batch)]
        return quantile, np.random.Generator(np.random.PCG64([self._seed, trial]))

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]:
        return [VariantDraw(dropout=1)] * len(plan.samples)
