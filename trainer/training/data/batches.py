"""Micro-batches as tensors: read, noised and pinned on threads, ahead of the loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.base.concurrency import map_ahead
from trainer.base.devices import pinned
from trainer.cache.reader import CacheReader
from trainer.config import Config
from trainer.families.base import Family, Models
from trainer.families.inputs import Input, Inputs, map_tensors
from trainer.families.objectives import Objective
from trainer.model.token_routing import draw_route
from trainer.training.data.captions import LiveCaptions, TrainedCaptions
from trainer.training.data.density import TimestepDensity
from trainer.training.data.order import MicroBatch, Order
from trainer.training.losses import LossFn

_MIN_AHEAD = 4


class Batch(NamedTuple):
    """One micro-batch of B samples from one bucket."""

    plan: MicroBatch
    noisy: Tensor
    """(B, channels, *grid), fp32: the noised latents."""
    timesteps: Tensor
    """(B,): int64 indices of the schedule for diffusion, or fp32 sigmas in [0, 1] for flow matching."""
    target: Tensor
    """(B, channels, *grid), fp32: what the denoiser should predict."""
    weights: Tensor
    """(B,), fp32: each sample's share of the step's loss, which is 0 for padding."""
    inputs: Inputs
    """The family's inputs other than the latent, `view`, and any `route`. See `Family.predict`."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(self.plan, *map_tensors(list(self[1:]), change))


@dataclass(frozen=True)
class BatchLoader:
    reader: CacheReader
    order: Order
    config: Config
    objective: Objective
    inputs: Sequence[Input]
    """The inputs to read from the cache, besides the latent."""
    device: torch.device
    dtype: torch.dtype
    pad: bool = False
    """Fill short micro-batches with zero-weight copies, so that compiled code and all ranks see one batch size."""
    captions: LiveCaptions | TrainedCaptions | None = None
    density: TimestepDensity = field(default_factory=TimestepDensity)

    def stream(self, plans: Iterable[MicroBatch]) -> Iterator[Batch]:
        ahead = max(self.reader.parallel_reads // self.order.batch_size, _MIN_AHEAD)
        return map(self._to_device, map_ahead(self._assemble, plans, threads=ahead // 2, ahead=ahead))

    def in_order(self, order: Order, *, pad: bool) -> "BatchLoader":
        """A loader that takes this order's timesteps as they are."""
        return replace(self, order=order, pad=pad, density=TimestepDensity())

    def load(self, plan: MicroBatch) -> Batch:
        return self._to_device(self._assemble(plan))

    def with_trained_text(self, batch: Batch) -> Batch:
        """Add the text of encoders that are being trained. Call it inside the forward pass."""
        return self._with_text(batch, self.captions) if isinstance(self.captions, TrainedCaptions) else batch

    def _assemble(self, plan: MicroBatch) -> Batch:
        real = self.reader.read(plan.samples, self.order.variant_draws(plan), self.config.captions.dropout)
        samples, weights = self._padded(real), [0.0 if plan.is_filler else s.weight / plan.step_samples for s in real]
        weights += [0.0] * (len(samples) - len(weights))

        clean, noise, quantiles, generators, loss = [], [], [], [], self.config.loss
        for slot, latent in enumerate((sample.inputs["latent"] for sample in samples), plan.first_slot):
            (uniform, random), mean = self.order.randomness(plan.step, slot), latent["mean"].float()
            quantile, importance = self.density.draw(uniform)
            quantiles.append(quantile)
            weights[slot - plan.first_slot] *= importance
            draws = torch.from_numpy(random.standard_normal((2, *mean.shape), dtype=np.float32))
            clean.append(mean + latent["std"].float() * draws[0] if "std" in latent else mean)
            if loss.noise_offset:
                offsets = random.standard_normal((len(mean), *[1] * (mean.ndim - 1)), np.float32)
                draws[1] += loss.noise_offset * torch.from_numpy(offsets)
            noise.append(draws[1])
            generators.append(random)

        noised = self.objective(torch.stack(clean), torch.stack(noise), torch.tensor(quantiles))
        shares = torch.tensor(weights)
        if loss.min_snr_gamma:
            shares *= self.objective.min_snr_weights(noised.timesteps, loss.min_snr_gamma)
        inputs = {"view": {"geometry": torch.tensor([sample.view.as_seen.geometry for sample in samples])}}
        for kind in self.inputs:
            entries = [sample.inputs.get(kind.name) or kind.default(clean[0]) for sample in samples]
            inputs[kind.name] = kind.collate(entries)
        if share := self.config.train.token_routing:
            inputs["route"] = draw_route(clean[0].shape, share, generators[0])
        return Batch(plan, *noised, shares, inputs).map(lambda tensor: pinned(tensor, self.device))

    def _padded(self, rows: list) -> list:
        return rows + rows[:1] * (self.order.batch_size - len(rows) if self.pad else 0)

    def _to_device(self, batch: Batch) -> Batch:
        batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
        for kind in self.inputs:
            cast = Tensor.float if kind.keeps_fp32 else self._cast
            batch.inputs[kind.name] = map_tensors(batch.inputs[kind.name], cast)
        return self._with_text(batch, self.captions) if isinstance(self.captions, LiveCaptions) else batch

    def _with_text(self, batch: Batch, encoder: LiveCaptions | TrainedCaptions) -> Batch:
        draws = self.order.variant_draws(batch.plan)
        captions = self._padded(self.reader.captions(batch.plan.samples, draws))
        text = encoder.encode(captions, self._padded([draw.dropout < self.config.captions.dropout for draw in draws]))
        return batch._replace(inputs=batch.inputs | {"text": map_tensors(text, self._cast)})

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)


def compute_loss(family: Family, models: Models, batch: Batch, loss_fn: LossFn) -> Tensor:
    """Each sample's loss, (B,), before `batch.weights`."""
    prediction = family.predict(models, batch.noisy, batch.timesteps, batch.inputs)
    return loss_fn(prediction, batch.target, batch.inputs["mask"]["mask"], batch.timesteps)
