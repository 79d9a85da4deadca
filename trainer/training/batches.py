"""Micro-batches as tensors: read, noised and pinned on threads, ahead of the loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.cache.reader import CacheReader
from trainer.concurrency import map_ahead
from trainer.families.base import Family, Tensors
from trainer.families.objectives import Objective
from trainer.training.order import BatchOrder, MicroBatch

_MIN_AHEAD = 4
_QUANTILES = 1 << 23  # so few that a quantile times the number of timesteps never rounds up to that number in fp32


class Batch(NamedTuple):
    plan: MicroBatch
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    views: Tensor
    weights: Tensor
    """Each sample's share of the step's loss."""
    text: Tensors


@dataclass(frozen=True)
class Feed:
    reader: CacheReader
    order: BatchOrder
    objective: Objective
    device: torch.device
    dtype: torch.dtype
    pad: bool = False
    """Fill short micro-batches with weightless copies, so that compiled code sees one batch size."""

    def stream(self, plans: Iterable[MicroBatch]) -> Iterator[Batch]:
        ahead = max(self.reader.parallel_reads // self.order.batch_size, _MIN_AHEAD)
        return map(self._to_device, map_ahead(self._assemble, plans, threads=ahead // 2, ahead=ahead))

    def load(self, plan: MicroBatch) -> Batch:
        return self._to_device(self._assemble(plan))

    def _assemble(self, plan: MicroBatch) -> Batch:
        samples = self.reader.read(plan.samples)
        weights = [0.0 if plan.is_filler else 1 / plan.step_samples] * len(samples)
        padding = self.order.batch_size - len(samples) if self.pad else 0
        samples, weights = samples + samples[:1] * padding, weights + [0.0] * padding

        clean, noise, quantiles = [], [], []
        for slot, sample in enumerate(samples, plan.first_slot):
            random, mean = self.order.randomness(plan.step, slot), sample.latent["mean"].float()
            quantiles.append(int(random.integers(_QUANTILES)) / _QUANTILES)
            draws = torch.from_numpy(random.standard_normal((2, *mean.shape), dtype=np.float32))
            clean.append(mean + sample.latent["std"].float() * draws[0])
            noise.append(draws[1])

        noised = self.objective(torch.stack(clean), torch.stack(noise), torch.tensor(quantiles))
        tensors = (*noised, torch.tensor([sample.view for sample in samples]), torch.tensor(weights))
        text = {name: torch.stack([sample.text[name] for sample in samples]) for name in samples[0].text}
        return _each_tensor(Batch(plan, *tensors, text), self._pin)

    def _pin(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0, and pinning would open a context there
            return tensor.pin_memory()

    def _to_device(self, batch: Batch) -> Batch:
        batch = _each_tensor(batch, lambda tensor: tensor.to(self.device, non_blocking=True))
        text = {name: t.to(self.dtype) if t.is_floating_point() else t for name, t in batch.text.items()}
        return batch._replace(text=text)


def compute_loss(family: Family, denoiser: nn.Module, batch: Batch) -> Tensor:
    """This micro-batch's part of the step's mean squared error."""
    prediction = family.predict(denoiser, batch.noisy, batch.timesteps, batch.text, batch.views)
    errors = (prediction.float() - batch.target).square().flatten(1).mean(1)
    return (errors * batch.weights).sum()


def _each_tensor(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    plan, *tensors, text = batch
    return Batch._make((plan, *map(change, tensors), {name: change(tensor) for name, tensor in text.items()}))
