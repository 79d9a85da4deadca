"""`steadytune plan`: what a run would amount to. It reads the model's configs, and none of its weights."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.cache.build import planning
from trainer.cache.compatibility import find_compatible_manifest
from trainer.cache.keys import Precisions
from trainer.cache.reader import CacheReader
from trainer.config import Config
from trainer.config.schema import DEFAULT_STEPS
from trainer.families import Family, open_family
from trainer.families.base import DTYPES
from trainer.inspection.advice import Advice, advise, room_on
from trainer.inspection.survey import survey
from trainer.model.adapters import choose_adapters
from trainer.model.lora_files import initial_lora
from trainer.model.memory.estimate import Footprint, estimate_footprint
from trainer.model.memory.tracing import trace_pass
from trainer.parallel.engines import shares_of
from trainer.results import Skipped
from trainer.training.order import BatchOrder


@dataclass(frozen=True)
class Bucket:
    height: int
    width: int
    samples: int


@dataclass(frozen=True)
class Forecast:
    family: str
    samples: int
    samples_per_epoch: int
    skipped: list[Skipped]
    buckets: list[Bucket]
    global_batch_size: int
    steps: int
    epochs: float
    latent_bytes: int
    text_bytes: int
    memory: Footprint
    advice: Advice | None
    """If a card was named, and anything fits it."""


class _Data(NamedTuple):
    shapes: NDArray[np.int32]
    repeats: NDArray[np.int32]
    skipped: list[Skipped]
    latent_bytes: int
    text_bytes: int


def forecast(config: Config, ranks: int, card_bytes: float | None = None) -> Forecast:
    family, train = open_family(config.model), config.train
    data = _from_sources(config, family) if config.data.sources else _from_cache(config, family)
    global_batch_size = train.global_batch_size or train.batch_size * ranks
    sizes = {"batch_size": train.batch_size, "global_batch_size": global_batch_size}
    order = BatchOrder(data.shapes, data.repeats, seed=config.seed, **sizes)
    steps = order.steps_for(train.epochs) if train.epochs else train.steps or DEFAULT_STEPS
    buckets = [Bucket(h, w, samples) for (h, w), samples in Counter(map(tuple, data.shapes.tolist())).most_common()]
    largest = max(buckets, key=lambda bucket: bucket.height * bucket.width)
    adapters = choose_adapters(config, family, initial_lora(config, family))
    trace = trace_pass(config, family, adapters, family.latent_shape(largest.height, largest.width), on_gpu=True)
    room = room_on(card_bytes) if card_bytes else math.inf
    return Forecast(
        family=family.name,
        samples=len(data.repeats),
        samples_per_epoch=int(data.repeats.sum()),
        skipped=sorted(data.skipped),
        buckets=buckets,
        global_batch_size=global_batch_size,
        steps=steps,
        epochs=steps * order.micro_batches_per_step / order.micro_batches_per_epoch,
        latent_bytes=data.latent_bytes,
        text_bytes=data.text_bytes,
        memory=estimate_footprint(trace, config, shares_of(config.distributed, ranks), ranks, room),
        advice=advise(config, ranks, room, trace) if card_bytes else None,
    )


def _from_sources(config: Config, family: Family) -> _Data:
    plan, stored = survey(config, family), Precisions.of(config, family)
    planning.report(plan)
    samples = [(picture, views) for picture in plan.images for views in picture.views]
    distinct = {(picture.record.digest, view) for picture, views in samples for view in views}
    latents = Counter((view.height, view.width) for _, view in distinct)
    latent_values = sum(family.latent_values(*shape) * n for shape, n in latents.items())
    captions = {caption for picture in plan.images if config.cache.captions for caption in picture.captions(config)}
    text_values = family.text_values([*sorted(captions), ""])  # and the unconditional one
    return _Data(
        np.array([(views[0].height, views[0].width) for _, views in samples], np.int32),
        np.array([picture.repeats for picture, _ in samples], np.int32),
        plan.skipped,
        latent_values * DTYPES[stored.stored_latents].itemsize,
        text_values * DTYPES[stored.stored_text].itemsize,
    )


def _from_cache(config: Config, family: Family) -> _Data:
    manifest = find_compatible_manifest(config, family)
    reader = CacheReader(manifest)
    return _Data(reader.shapes, reader.repeats, manifest.skipped(), *reader.latent_and_text_bytes())
