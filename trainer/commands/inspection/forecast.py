"""`steadytune plan`: what a run would amount to. It reads the model's configs, and loads none of its weights."""

import math
from dataclasses import dataclass

import numpy as np

from trainer.base.results import Skipped
from trainer.cache.compatibility import find_compatible_manifest
from trainer.cache.keys import reads_caption, reads_pixels
from trainer.cache.manifest import number_buckets, sizes_of
from trainer.cache.plan.samples import entries_of, stored_bytes
from trainer.cache.plan.summary import Summary
from trainer.cache.reader import CacheReader
from trainer.commands.inspection.survey import Survey
from trainer.config import Config, with_values
from trainer.data.mixing import shares_of
from trainer.families import Family, check_model, open_family, settle_clips
from trainer.families.inputs import frames_of, reference_sizes, total_pixels
from trainer.memory.advice import Advice, advise, memory_budget, ranks_needed
from trainer.memory.autoencoder import encoding_bytes
from trainer.memory.estimate import Footprint, estimate_footprint
from trainer.memory.tracing import trace_for_gpu
from trainer.methods.lora.files import check_lora_files
from trainer.parallel.mesh import Mesh
from trainer.sampling.distilled import announce_distillation
from trainer.training.held_out import choose_held_out
from trainer.training.schedule import batch_order, choose_global_batch_size, count_steps

_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Bucket:
    height: int
    width: int
    samples: int
    references: list[tuple[int, ...]]
    """Each reference's height and width."""
    frames: int


@dataclass(frozen=True)
class Forecast:
    family: str
    samples: int
    samples_per_epoch: int
    held_out: int
    skipped: list[Skipped]
    buckets: list[Bucket]
    global_batch_size: int
    steps: int
    epochs: float
    latent_bytes: int
    text_bytes: int
    mesh: dict[str, int]
    """The copies of the training state, the ranks that each is sharded over, and those that share a sample."""
    memory: Footprint
    vae_bytes: int
    """The peak while preprocessing encodes one image."""
    text_encoder_bytes: int
    advice: Advice | None
    """The suggested settings. None if no GPU was named, or if nothing fits it."""
    ranks_needed: int | None
    """If nothing fits, the `distributed.context_parallel` at which that many such GPUs would."""
    summary: Summary | None
    """None for a config without sources."""
    held_out_images: list[str]
    """Empty if only their number is known."""


class _Sources:
    """What the sources hold, in the form that `CacheReader` has for a cache."""

    def __init__(self, config: Config, family: Family) -> None:
        self._config, self._family, survey = config, family, Survey(config, family)
        held_out, is_exact = survey.held_out()
        self.skipped, self.summary = survey.plan.skipped, survey.summarise()
        self.summary.report()
        self._samples = [(image, views) for image in survey.plan.images for views in image.views]
        buckets, self.bucket_sizes = number_buckets(
            sizes_of(view, image.reference_sizes(family.reference, view, config)) for image, (view, *_) in self._samples
        )
        self.buckets = np.array(buckets, np.int32)
        self.repeats = np.array([image.repeats for image, _ in self._samples], np.int32)
        self.source_numbers = np.array([image.container.root.source for image, _ in self._samples], np.int32)
        self.shares = shares_of(config.data.sources)
        self.held_out = [number for number, (image, _) in enumerate(self._samples) if image in held_out]
        self.held_out_names = [image.source for image in held_out if is_exact]

    def latent_and_text_bytes(self) -> tuple[int, int]:
        config, totals = self._config, [0, 0]
        for kind in self._family.inputs:
            is_cached = config.cache.captions or reads_pixels(kind)
            entries = {
                entry.content: entry
                for image, views in self._samples
                for entry in entries_of(kind, image, views, image.captions(config) if is_cached else (), config)
                if entry
            }
            totals[reads_caption(kind)] += stored_bytes(kind, entries.values(), config.cache)
        return totals[0], totals[1]


def forecast(config: Config, ranks: int, card_bytes: float | None = None, nodes: int | None = None) -> Forecast:
    nodes = nodes or math.ceil(ranks / _GPUS_IN_A_NODE)
    ranks_by_node = [len(range(node, ranks, nodes)) for node in range(min(nodes, ranks))]
    family, mesh = open_family(config), Mesh.for_training(config.distributed, ranks_by_node)
    config = settle_clips(config, family)
    check_model(family, config, encodes=bool(config.data.sources))
    data: _Sources | CacheReader
    if config.data.sources:
        data = _Sources(config, family)
        held_out, names, skipped, summary = data.held_out, data.held_out_names, data.skipped, data.summary
    else:
        data = CacheReader(manifest := find_compatible_manifest(config, family))
        config = with_values(config, manifest.marker.recipe.clip_settings, "the cache")
        held_out = choose_held_out(config, data).samples
        skipped, summary = manifest.skipped(), None
        names = manifest.table("texts")["source"].take(held_out).to_pylist() if held_out else []
    global_batch_size = choose_global_batch_size(config.train, mesh)
    order = batch_order(data, held_out, config, global_batch_size)
    steps, (latent_bytes, text_bytes) = count_steps(config.train, order), data.latent_and_text_bytes()
    buckets = [
        Bucket(sizes["image"][0], sizes["image"][1], samples, reference_sizes(sizes), frames_of(sizes))
        for sizes, samples in zip(data.bucket_sizes, np.bincount(data.buckets).tolist(), strict=True)
    ]
    largest = max(data.bucket_sizes, key=total_pixels)
    check_lora_files(config, family)
    announce_distillation(config, family, trains=True)
    trace = trace_for_gpu(config, family, largest)
    budget = memory_budget(card_bytes) if card_bytes else math.inf
    advice = advise(config, ranks_by_node, global_batch_size, budget, trace) if card_bytes else None
    return Forecast(
        family=family.name,
        samples=len(data.repeats),
        samples_per_epoch=order.samples_per_epoch,
        held_out=len(held_out),
        skipped=sorted(skipped),
        buckets=sorted(buckets, key=lambda bucket: (bucket.samples, bucket.height, bucket.width), reverse=True),
        global_batch_size=global_batch_size,
        steps=steps,
        epochs=order.epochs_in(steps),
        latent_bytes=latent_bytes,
        text_bytes=text_bytes,
        mesh={"replicate": mesh.replicate, "shard": mesh.sharded_over(config.distributed), "context": mesh.context},
        memory=estimate_footprint(trace, config, mesh, budget),
        vae_bytes=encoding_bytes(config, family, largest),
        text_encoder_bytes=family.text.weight_bytes(config.cache) if family.text and config.data.sources else 0,
        advice=advice,
        ranks_needed=ranks_needed(config, global_batch_size, budget, trace) if card_bytes and not advice else None,
        summary=summary,
        held_out_images=sorted(set(names)),
    )
