"""Which samples each step trains on: a pure function of the seed, the step and the manifest."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.base.errors import UsageError
from trainer.cache.reader import VariantDraw
from trainer.families.inputs import Sizes, total_pixels
from trainer.parallel.mesh import Mesh

ORDER_VERSION = 1
"""Recorded in checkpoints. Raise it when a step would get other samples or other noise."""

MAX_EPOCH_SAMPLES = 200_000_000
_STEPS_AHEAD = 16
QUANTILES = 1 << 23  # so few that a quantile times the number of timesteps never rounds up to that number in fp32


class _Stream(IntEnum):
    SAMPLES = 0
    MICRO_BATCHES = 1
    NOISE = 2
    VARIANTS = 3
    DROPOUT = 4
    STRATA = 5


class MicroBatch(NamedTuple):
    step: int
    samples: list[int]
    first_slot: int
    """The position of its first sample in the step's global batch."""
    step_samples: int
    """The number of real samples in the whole step, on all ranks."""
    is_filler: bool = False
    """A filler's loss is weighted by zero. It only keeps this rank's count of forward passes equal to the others'."""
    is_last: bool = True


def share_of(batches: list[list[int]], step: int, batch_size: int, mesh: Mesh) -> list[MicroBatch]:
    """This data-parallel rank's part of a global batch. Every rank gets equally many micro-batches."""
    step_samples = sum(map(len, batches))
    numbers = range(mesh.dp_rank, len(batches) + -len(batches) % mesh.dp_size, mesh.dp_size)
    return [
        MicroBatch(
            step,
            batches[number] if number < len(batches) else batches[0][:1],
            first_slot=number * batch_size,
            step_samples=step_samples,
            is_filler=number >= len(batches),
            is_last=number == numbers[-1],
        )
        for number in numbers
    ]


class Order(Protocol):
    batch_size: int

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        """The quantile of one sample's timestep, and the generator of its noise."""

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]: ...


class BatchOrder:
    """Each epoch cuts every shuffled bucket into micro-batches and shuffles those. Steps run on across epochs."""

    def __init__(
        self,
        buckets: NDArray[np.int32],
        repeats: NDArray[np.integer],
        *,
        seed: int,
        batch_size: int,
        global_batch_size: int,
        passes: int = 1,
        is_stratified: bool = False,
    ) -> None:
        """With several `passes`, the repeats are those of that many of the user's epochs, which are shuffled as one."""
        if (total := int(repeats.sum(dtype=np.int64))) > MAX_EPOCH_SAMPLES:
            raise UsageError(
                f"An epoch has {total:,} samples, over the limit of {MAX_EPOCH_SAMPLES:,}. "
                "Lower `repeats`, or choose shares nearer to the sources' sizes."
            )
        self.seed, self.batch_size = seed, batch_size
        self.micro_batches_per_step = global_batch_size // batch_size
        by_bucket = np.argsort(buckets, kind="stable").astype(np.int32)
        self._slots = np.repeat(by_bucket, repeats[by_bucket])
        ends = np.cumsum(np.bincount(buckets[self._slots])).tolist()
        self._spans = [(start, end) for start, end in pairwise([0, *ends]) if start < end]
        self._starts = np.concatenate([*(np.arange(start, end, batch_size) for start, end in self._spans), [total]])
        self.micro_batches_per_epoch = len(self._starts) - 1
        self.samples_per_epoch = round(total / passes)
        self._bucket_of, self._passes = buckets, passes
        self._epoch = lru_cache(2)(self._shuffle)
        self._strata = lru_cache(_STEPS_AHEAD)(self._shuffle_strata) if is_stratified else None

    @property
    def short_micro_batches(self) -> int:
        """The number of short micro-batches in an epoch. A bucket's last one takes what is left."""
        return int((np.diff(self._starts) < self.batch_size).sum())

    def steps_for(self, epochs: int) -> int:
        return math.ceil(epochs * self.micro_batches_per_epoch / (self._passes * self.micro_batches_per_step))

    def epochs_in(self, steps: int) -> float:
        return steps * self.micro_batches_per_step * self._passes / self.micro_batches_per_epoch

    def global_batch(self, step: int) -> list[list[int]]:
        first = (step - 1) * self.micro_batches_per_step
        return [self.micro_batch(number) for number in range(first, first + self.micro_batches_per_step)]

    def share(self, step: int, mesh: Mesh) -> list[MicroBatch]:
        return share_of(self.global_batch(step), step, self.batch_size, mesh)

    def warm_up_batches(self, bucket_sizes: Sequence[Sizes], *, padded: bool) -> list[MicroBatch]:
        """A zero-weight micro-batch from each bucket, the largest first."""
        batches = [self._slots[start : min(start + self.batch_size, end)].tolist() for start, end in self._spans]
        pixels = list(map(total_pixels, bucket_sizes))
        batches.sort(key=lambda samples: -(1 if padded else len(samples)) * pixels[self._bucket_of[samples[0]]])
        return [MicroBatch(0, samples, first_slot=0, step_samples=1, is_filler=True) for samples in batches]

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        random = np.random.Generator(self._bits(_Stream.NOISE, step, slot))
        drawn = int(random.integers(QUANTILES))
        if self._strata:  # a slot's stratum is random too, so a short micro-batch biases nothing
            strata = self._strata(step)
            drawn = (int(strata[slot % len(strata)]) * QUANTILES + drawn) // len(strata)
        return drawn / QUANTILES, random

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]:
        """Each sample's variant, drawn from a separate stream, so that adding variants does not change the noise."""
        slots = range(plan.first_slot, plan.first_slot + len(plan.samples))
        generators = (np.random.Generator(self._bits(_Stream.VARIANTS, plan.step, slot)) for slot in slots)
        return [VariantDraw(*generator.random(3)) for generator in generators]

    def dropout_seed(self, plan: MicroBatch) -> int:
        return int(self._bits(_Stream.DROPOUT, plan.step, plan.first_slot).random_raw())

    def micro_batch(self, number: int) -> list[int]:
        epoch, position = divmod(number, self.micro_batches_per_epoch)
        slots, micro_batches = self._epoch(epoch)
        chosen = micro_batches[position]
        return slots[self._starts[chosen] : self._starts[chosen + 1]].tolist()

    def _shuffle(self, epoch: int) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        bits = self._bits(_Stream.SAMPLES, epoch)
        slots = np.concatenate([self._slots[start:end][_permutation(bits, end - start)] for start, end in self._spans])
        return slots, _permutation(self._bits(_Stream.MICRO_BATCHES, epoch), self.micro_batches_per_epoch)

    def _shuffle_strata(self, step: int) -> NDArray[np.intp]:
        return _permutation(self._bits(_Stream.STRATA, step), self.micro_batches_per_step * self.batch_size)

    def _bits(self, stream: _Stream, *position: int) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(stream, *position)))


def _permutation(bits: np.random.PCG64, length: int) -> NDArray[np.intp]:
    """By sorting raw bits, because NumPy keeps those the same across its releases, but not its `permutation`."""
    return np.argsort(bits.random_raw(length), kind="stable")
