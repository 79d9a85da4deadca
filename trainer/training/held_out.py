"""The images that are kept out of training, and the fixed test that is made of them."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.cache.manifest import Manifest
from trainer.cache.reader import VariantDraw
from trainer.config import Config
from trainer.config.schema import ValidationConfig
from trainer.errors import UsageError
from trainer.training.order import MicroBatch, deal


def hold_out(manifest: Manifest, config: ValidationConfig) -> list[int]:
    """The first images in the manifest, which a hash of their content orders. So most stay when images are added."""
    if not config.split:
        return []
    texts = manifest.table("texts")
    sources, is_subject = texts["source"], pc.invert(texts["regularisation"])
    images = pc.unique(sources.filter(is_subject))
    chosen = images[: min(math.ceil(round(len(images) * config.split, 9)), config.max_images)]
    # An image's other resolutions go with it, and so do its copies under other names.
    latents = pc.struct_field(pc.list_element(manifest.table("samples")["views"], 0), "entry")
    is_held = pc.is_in(latents, pa.array(latents.filter(pc.is_in(sources, chosen)).to_numpy()))
    if not pc.any(pc.and_not(is_subject, is_held)).as_py():
        raise UsageError("validation.split leaves no image to train on. Add images, or set it to 0.")
    return np.flatnonzero(is_held.to_numpy()).tolist()


class FixedOrder:
    """Each held-out sample, with its first view and caption, at evenly spread levels and always the same noise."""

    def __init__(self, held_out: list[int], shapes: NDArray[np.int32], config: Config) -> None:
        self.batch_size, self._seed, levels = config.train.batch_size, config.seed, config.validation.levels
        by_bucket: dict[tuple[int, ...], list[tuple[int, int, float]]] = {}
        for number, sample in enumerate(held_out):
            trials = [(sample, number * levels + level, (level + 0.5) / levels) for level in range(levels)]
            by_bucket.setdefault(tuple(shapes[sample]), []).extend(trials)
        size = self.batch_size
        self._batches = [own[at : at + size] for own in by_bucket.values() for at in range(0, len(own), size)]

    def share(self, rank: int, ranks: int) -> list[MicroBatch]:
        return deal([[sample for sample, *_ in batch] for batch in self._batches], 0, self.batch_size, rank, ranks)

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        batch = self._batches[slot // self.batch_size % len(self._batches)]  # fillers and padding lie past the ends
        _, trial, quantile = batch[slot % self.batch_size % len(batch)]
        return quantile, np.random.Generator(np.random.PCG64([self._seed, trial]))

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]:
        return [VariantDraw(dropout=1)] * len(plan.samples)
