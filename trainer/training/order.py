"""Which samples and random numbers each step gets: a pure function of the seed, the step and the manifest.

A step's global batch is a row of slots, one for each sample, cut into micro-batches. Every random number is seeded by
the step and the slot, and never by the rank, so that any number of ranks trains on the same values.
"""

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
QUANTILES = 1 << 23  # so few that a quantile times the number of timesteps never rounds up to that number in fp32
_STEPS_LOADED_AHEAD = 16


class _RandomStream(IntEnum):
    """Independent streams of random numbers, so that a draw more in one of them changes no other."""

    SAMPLES = 0
    MICRO_BATCHES = 1
    NOISE = 2
    VARIANTS = 3
    DROPOUT = 4
    STRATA = 5


class MicroBatch(NamedTuple):
    """The samples of one forward pass, all from one bucket."""

    step: int
    samples: list[int]
    """Their rows in the manifest."""
    first_slot: int
    """The position of the first of them in the step's global batch."""
    step_samples: int
    """The number of real samples in the whole step, on all ranks."""
    is_filler: bool = False
    """A filler's loss is weighted by zero. It only keeps this rank's count of forward passes equal to the others'."""
    is_last: bool = True
    """Whether it is this rank's last in the step, after which the ranks sum their gradients."""

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + len(self.samples))


def share_of(global_batch: list[list[int]], step: int, batch_size: int, mesh: Mesh) -> list[MicroBatch]:
    """This data-parallel rank's part of a global batch. Fillers give every rank equally many micro-batches."""
    step_samples = sum(map(len, global_batch))
    rounds = math.ceil(len(global_batch) / mesh.dp_size)
    numbers = range(mesh.dp_rank, rounds * mesh.dp_size, mesh.dp_size)
    share = []
    for number in numbers:
        is_filler = number >= len(global_batch)
        samples = global_batch[0][:1] if is_filler else global_batch[number]
        is_last = number == numbers[-1]
        share.append(MicroBatch(step, samples, number * batch_size, step_samples, is_filler, is_last))
    return share


class Order(Protocol):
    """The source of a batch's random numbers. Training has a `BatchOrder`, and each measurement a fixed one."""

    batch_size: int

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        """The quantile of one sample's timestep, and the generator of its noise."""

    def variant_draws(self, micro_batch: MicroBatch) -> list[VariantDraw]:
        """What picks each sample's crop and caption. By default it gets the first, and keeps its caption."""
        return [VariantDraw(dropout=1)] * len(micro_batch.samples)


class BatchOrder(Order):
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
        """`buckets` and `repeats` have a value for each sample.

        Mixing sources by share may need several of the user's epochs before every sample has a whole number of repeats.
        `passes` is that number of epochs, and they are shuffled as one.
        """
        total = int(repeats.sum(dtype=np.int64))
        if total > MAX_EPOCH_SAMPLES:
            raise UsageError(
                f"An epoch has {total:,} samples, over the limit of {MAX_EPOCH_SAMPLES:,}. "
                "Lower `repeats`, or choose shares nearer to the sources' sizes."
            )
        self.seed = seed
        self.batch_size = batch_size
        self.micro_batches_per_step = global_batch_size // batch_size
        self.samples_per_epoch = round(total / passes)
        self._bucket_of = buckets
        self._passes = passes
        self._is_stratified = is_stratified

        # An epoch's samples before shuffling: sorted by bucket, and each as often as it is repeated.
        by_bucket = np.argsort(buckets, kind="stable").astype(np.int32)
        self._samples = np.repeat(by_bucket, repeats[by_bucket])
        bucket_ends = np.cumsum(np.bincount(buckets[self._samples])).tolist()
        self._bucket_spans = [(start, end) for start, end in pairwise([0, *bucket_ends]) if start < end]
        starts = [np.arange(start, end, batch_size) for start, end in self._bucket_spans]
        self._micro_batch_edges = np.concatenate([*starts, [total]])
        self.micro_batches_per_epoch = len(self._micro_batch_edges) - 1

        self._shuffled_epoch = lru_cache(2)(self._shuffle_epoch)
        self._shuffled_strata = lru_cache(_STEPS_LOADED_AHEAD)(self._shuffle_strata)

    @property
    def short_micro_batches(self) -> int:
        """The number of short micro-batches in an epoch. A bucket's last one takes what is left."""
        return int((np.diff(self._micro_batch_edges) < self.batch_size).sum())

    def steps_for(self, epochs: int) -> int:
        return math.ceil(epochs * self.micro_batches_per_epoch / (self._passes * self.micro_batches_per_step))

    def epochs_in(self, steps: int) -> float:
        return steps * self.micro_batches_per_step * self._passes / self.micro_batches_per_epoch

    def global_batch(self, step: int) -> list[list[int]]:
        """The samples of each micro-batch of a step, on all ranks. Steps count from 1."""
        first = (step - 1) * self.micro_batches_per_step
        return [self.micro_batch(number) for number in range(first, first + self.micro_batches_per_step)]

    def share(self, step: int, mesh: Mesh) -> list[MicroBatch]:
        """This rank's micro-batches of a step."""
        return share_of(self.global_batch(step), step, self.batch_size, mesh)

    def micro_batch(self, number: int) -> list[int]:
        """The samples of the run's micro-batch of that number, counted from 0 across steps and epochs."""
        epoch, position = divmod(number, self.micro_batches_per_epoch)
        samples, micro_batches = self._shuffled_epoch(epoch)
        chosen = micro_batches[position]
        start, end = self._micro_batch_edges[chosen : chosen + 2]
        return samples[start:end].tolist()

    def warm_up_batches(self, bucket_sizes: Sequence[Sizes], *, padded: bool) -> list[MicroBatch]:
        """A zero-weight micro-batch from each bucket, the largest first."""

        def pixels(samples: list[int]) -> int:
            rows = self.batch_size if padded else len(samples)
            return rows * total_pixels(bucket_sizes[self._bucket_of[samples[0]]])

        batches = [self._samples[start:end][: self.batch_size].tolist() for start, end in self._bucket_spans]
        batches.sort(key=pixels, reverse=True)
        return [MicroBatch(0, samples, first_slot=0, step_samples=1, is_filler=True) for samples in batches]

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        random = np.random.Generator(self._bits(_RandomStream.NOISE, step, slot))
        drawn = int(random.integers(QUANTILES))
        if self._is_stratified:
            # Each slot draws from its own band of the quantiles. The bands are shuffled, so that the empty slots of a
            # short micro-batch bias nothing.
            strata = self._shuffled_strata(step)
            stratum = int(strata[slot % len(strata)])
            drawn = (stratum * QUANTILES + drawn) // len(strata)
        return drawn / QUANTILES, random

    def variant_draws(self, micro_batch: MicroBatch) -> list[VariantDraw]:
        draws = []
        for slot in micro_batch.slots:
            random = np.random.Generator(self._bits(_RandomStream.VARIANTS, micro_batch.step, slot))
            draws.append(VariantDraw(*random.random(3)))
        return draws

    def dropout_seed(self, micro_batch: MicroBatch) -> int:
        return int(self._bits(_RandomStream.DROPOUT, micro_batch.step, micro_batch.first_slot).random_raw())

    def _shuffle_epoch(self, epoch: int) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        """The samples, shuffled within each bucket, and the order in which the micro-batches are taken."""
        bits = self._bits(_RandomStream.SAMPLES, epoch)
        buckets = [self._samples[start:end][_permutation(bits, end - start)] for start, end in self._bucket_spans]
        micro_batches = _permutation(self._bits(_RandomStream.MICRO_BATCHES, epoch), self.micro_batches_per_epoch)
        return np.concatenate(buckets), micro_batches

    def _shuffle_strata(self, step: int) -> NDArray[np.intp]:
        return _permutation(self._bits(_RandomStream.STRATA, step), self.micro_batches_per_step * self.batch_size)

    def _bits(self, stream: _RandomStream, *position: int) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(stream, *position)))


def _permutation(bits: np.random.PCG64, length: int) -> NDArray[np.intp]:
    """A random permutation. NumPy keeps its raw bits the same across releases, but not its own `permutation`."""
    return np.argsort(bits.random_raw(length), kind="stable")
