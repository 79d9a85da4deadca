"""The fastest settings that fit a given card, among those that keep the global batch size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainer.base.devices import USABLE_SHARE
from trainer.config import Config, flatten
from trainer.memory.estimate import estimate_footprint
from trainer.memory.remedies import if_allowed
from trainer.memory.tracing import Trace
from trainer.parallel.mesh import Mesh

_CONTEXT_BYTES = 0.8e9  # what CUDA and its libraries take before any tensor
_MAX_BATCH_SIZE = 16
_DEGREE = "distributed.context_parallel"
_ALWAYS_LISTED = ("train.batch_size", "train.global_batch_size", "distributed.strategy")


@dataclass(frozen=True)
class Advice:
    settings: dict[str, object]
    """Config values by key, each to be passed as a `--set`."""
    peak_bytes: int

    @property
    def flags(self) -> list[str]:
        return [f"--set {key}={str(value).lower()}" for key, value in self.settings.items()]


def memory_budget(card_bytes: float) -> float:
    return (card_bytes - _CONTEXT_BYTES) * USABLE_SHARE


def advise(config: Config, ranks_by_node: list[int], images: int, budget: float, trace: Trace) -> Advice | None:
    """Settings for a global batch of that many `images`.

    It prefers the least change to the weights, then the least gradient checkpointing, then the largest micro-batch.
    """
    ranks = sum(ranks_by_node)
    for savings in _memory_savings(ranks_by_node, [degree for degree in trace.context_degrees if ranks % degree == 0]):
        fitting = []
        for batch_size in _batch_sizes(images, ranks // savings[_DEGREE]):
            settings = {"train.batch_size": batch_size, "train.global_batch_size": images, **savings}
            if not (tried := if_allowed(config, settings | {"train.gradient_checkpointing": "auto"})):
                break
            footprint = estimate_footprint(trace, tried, Mesh.for_training(tried.distributed, ranks_by_node), budget)
            if footprint.run_bytes <= budget:
                fitting.append((footprint, settings))
        if fitting:
            footprint, settings = min(fitting, key=lambda fit: fit[0].checkpointing)
            share, now = footprint.checkpointing, flatten(config.model_dump())
            changes = {
                key: value
                for key, value in settings.items()
                if key in _ALWAYS_LISTED or (now[key], value) not in ((value, value), ("auto", "none"))
            }
            changes["train.gradient_checkpointing"] = share if share % 1 else bool(share)
            return Advice(changes, footprint.run_bytes)
    return None


def ranks_needed(config: Config, images: int, budget: float, trace: Trace) -> int | None:
    """The fewest ranks that make a sample fit by sharing it, for when fewer do not."""
    for degree in trace.context_degrees[1:]:
        advice = advise(config, [degree], images, budget, trace)
        if advice and advice.settings.get(_DEGREE, config.distributed.context_parallel) == degree:
            return degree
    return None


def _memory_savings(ranks_by_node: list[int], degrees: list[int]) -> Iterator[dict[str, Any]]:
    """Settings that save memory: first lossless ones, then lower precision and quantisation, then slow offloading."""
    ranks = sum(ranks_by_node)
    plain = {"distributed.strategy": "ddp", "distributed.offload": "none", "train.quantise": "none"}
    unchanged = plain | {"train.offload_blocks": 0, "train.stochastic_rounding": False}
    sharded: list[dict[str, Any]] = [{"distributed.strategy": "fsdp2"}] * (ranks > 1)
    sharded += [{"distributed.strategy": "fsdp2", "distributed.shard_size": ranks}] * (len(ranks_by_node) > 1)
    lossless = [{}, *[{"distributed.strategy": "zero2"}] * (ranks > 1), *sharded]
    costly: list[dict[str, Any]] = [
        {"train.stochastic_rounding": True},
        *({"train.quantise": kind} | way for kind in ("int8", "nf4") for way in ({}, *sharded)),
        *({"train.quantise": "nf4", "train.offload_blocks": share} for share in (0.5, 1)),
        {"distributed.strategy": "zero2", "distributed.offload": "optimizer"},
        *({"distributed.strategy": strategy, "distributed.offload": "all"} for strategy in ("fsdp2", "zero3")),
    ]
    # Sharing a sample costs only exchanges, so every degree is tried before the next loss of precision or speed.
    yield from (unchanged | way | {_DEGREE: degree} for degree in degrees for way in lossless)
    yield from (unchanged | way | {_DEGREE: degree} for way in costly for degree in degrees)


def _batch_sizes(images: int, ranks: int) -> Iterator[int]:
    """The micro-batch sizes that leave no rank idle, the largest first."""
    return (size for size in range(_MAX_BATCH_SIZE, 0, -1) if size == 1 or images % (size * ranks) == 0)
