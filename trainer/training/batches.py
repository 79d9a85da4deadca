"""Micro-batches as tensors: read, noised and pinned on threads, ahead of the loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.cache.reader import CacheReader, VariantDraw
from trainer.concurrency import map_ahead
from trainer.config import Config
from trainer.families.base import Family, Tensors, Text, each_tensor
from trainer.families.objectives import Objective
from trainer.training.captions import LiveCaptions, TrainedCaptions
from trainer.training.losses import LossFn
from trainer.training.order import MicroBatch, Order

_MIN_AHEAD = 4


class Batch(NamedTuple):
    plan: MicroBatch
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    views: Tensor
    weights: Tensor
    """Each sample's share of the step's loss."""
    masks: Tensor
    """Each latent cell's weight."""
    text: Text


@dataclass(frozen=True)
class BatchLoader:
    reader: CacheReader
    order: Order
    config: Config
    objective: Objective
    stack_text: Callable[[list[Tensors]], Text]
    device: torch.device
    dtype: torch.dtype
    pad: bool = False
    """Fill short micro-batches with weightless copies, so that compiled code and all ranks see one batch size."""
    captions: LiveCaptions | TrainedCaptions | None = None

    def stream(self, plans: Iterable[MicroBatch]) -> Iterator[Batch]:
        ahead = max(self.reader.parallel_reads // self.order.batch_size, _MIN_AHEAD)
        return map(self._to_device, map_ahead(self._assemble, plans, threads=ahead // 2, ahead=ahead))

    def load(self, plan: MicroBatch) -> Batch:
        return self._to_device(self._assemble(plan))

    def completed(self, batch: Batch) -> Batch:
        """Inside the pass: with the text of encoders that are trained."""
        if not isinstance(self.captions, TrainedCaptions):
            return batch
        variant_draws, dropout = self.order.variant_draws(batch.plan), self.config.captions.dropout
        captions = zip(self.reader.captions(batch.plan.samples, variant_draws), variant_draws, strict=True)
        kept = [None if draw.dropout < dropout else caption for caption, draw in captions]
        return batch._replace(text=self._cast(self.captions.encode(self._padded(kept))))

    def _assemble(self, plan: MicroBatch) -> Batch:
        variant_draws = self.order.variant_draws(plan)
        real = self.reader.read(plan.samples, variant_draws)
        samples, weights = self._padded(real), [0.0 if plan.is_filler else s.weight / plan.step_samples for s in real]
        weights += [0.0] * (len(samples) - len(weights))

        clean, noise, quantiles, loss = [], [], [], self.config.loss
        for slot, sample in enumerate(samples, plan.first_slot):
            (quantile, random), mean = self.order.randomness(plan.step, slot), sample.latent["mean"].float()
            quantiles.append(quantile)
            draws = torch.from_numpy(random.standard_normal((2, *mean.shape), dtype=np.float32))
            clean.append(mean + sample.latent["std"].float() * draws[0] if "std" in sample.latent else mean)
            if loss.noise_offset:
                draws[1] += loss.noise_offset * torch.from_numpy(random.standard_normal((len(mean), 1, 1), np.float32))
            noise.append(draws[1])

        noised = self.objective(torch.stack(clean), torch.stack(noise), torch.tensor(quantiles))
        shares = torch.tensor(weights)
        if loss.min_snr_gamma:
            shares *= self.objective.min_snr_weights(noised.timesteps, loss.min_snr_gamma)
        views = torch.tensor([sample.view.as_seen for sample in samples])
        masks = torch.stack([s.latent.get("mask", torch.ones(1, *clean[0].shape[1:])).float() for s in samples])
        text = {} if self.captions else self._text_of(variant_draws, [sample.text for sample in real])
        return _changed(Batch(plan, *noised, views, shares, masks, text), self._pin)

    def _text_of(self, variant_draws: list[VariantDraw], rows: list[Tensors]) -> Text:
        for row, draw in enumerate(variant_draws):
            if draw.dropout < self.config.captions.dropout:
                device = rows[row]["sequence"].device
                rows[row] = {name: tensor.to(device) for name, tensor in self.reader.unconditional().items()}
        return self.stack_text(self._padded(rows))

    def _padded(self, rows: list) -> list:
        return rows + rows[:1] * (self.order.batch_size - len(rows) if self.pad else 0)

    def _pin(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0, and pinning would open a context there
            return tensor.pin_memory()

    def _to_device(self, batch: Batch) -> Batch:
        batch = _changed(batch, lambda tensor: tensor.to(self.device, non_blocking=True))
        text = batch.text
        if isinstance(self.captions, LiveCaptions):
            variant_draws = self.order.variant_draws(batch.plan)
            text = self._text_of(
                variant_draws, self.captions.encode(self.reader.captions(batch.plan.samples, variant_draws))
            )
        return batch._replace(text=self._cast(text))

    def _cast(self, text: Text) -> Text:
        return each_tensor(text, lambda tensor: tensor.to(self.dtype))


def compute_loss(family: Family, denoiser: nn.Module, batch: Batch, loss_fn: LossFn) -> Tensor:
    """Each sample's, before `batch.weights`."""
    prediction = family.predict(denoiser, batch.noisy, batch.timesteps, batch.text, batch.views)
    return loss_fn(prediction, batch.target, batch.masks)


def _changed(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    plan, *tensors, text = batch
    return Batch._make((plan, *map(change, tensors), each_tensor(text, change)))
