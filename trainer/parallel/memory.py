"""The device memory that a strategy needs beside its shares of the weights, gradients and optimizer state."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

from torch import nn

from trainer.cluster.deepspeed_json import read_deepspeed_json
from trainer.config.schema import DistributedConfig
from trainer.parallel.mesh import Mesh

_FP32 = 4
_LARGEST_BUCKET = 50_000_000  # 200 MB of gradients, which is plenty to fill a link
_DDP_BROADCAST_BYTES = 250 << 20  # the buffer through which it sends rank 0's weights at the start
# DeepSpeed's defaults for stage 3: smaller tensors stay gathered, and it updates this many weights at a time.
_PERSISTENT, _SUB_GROUP = 100_000, 1_000_000_000


class Count(NamedTuple):
    frozen: int = 0
    trained: int = 0

    @classmethod
    def of(cls, parameters: Collection[nn.Parameter]) -> Self:
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        return cls(sum(parameter.numel() for parameter in parameters) - trained, trained)

    def bytes(self, frozen_size: int) -> int:
        return self.frozen * frozen_size + self.trained * _FP32


class WeightCounts(NamedTuple):
    """Numbers of weights. A module that is used in several places counts for each."""

    whole: Count
    largest_block: Count
    outside_blocks: Count
    in_small_tensors: Count
    largest_layer: int

    @classmethod
    def of(cls, model: nn.Module, blocks: Collection[nn.Module]) -> Self:
        """`blocks` are the units of sharding."""
        units, every = set(blocks), [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]

        def own(module: nn.Module) -> Iterator[nn.Parameter]:
            yield from module.parameters(recurse=False)
            yield from (parameter for child in module.children() if child not in units for parameter in own(child))

        return cls(
            Count.of(every),
            max((Count.of([*own(unit)]) for unit in units), key=sum, default=Count()),
            Count.of([*own(model)]),
            Count.of([parameter for parameter in every if parameter.numel() <= _PERSISTENT]),
            max(parameter.numel() for parameter in every),
        )


class ZeroBuckets(NamedTuple):
    """DeepSpeed's keys for its buffers, in weights. Its defaults take gigabytes, however small the model is."""

    reduce_bucket_size: int
    stage3_prefetch_bucket_size: int
    stage3_max_live_parameters: int
    stage3_max_reuse_distance: int

    @classmethod
    def of(cls, distributed: DistributedConfig, counts: WeightCounts) -> Self:
        """Sizes that follow the model's, unless the user's DeepSpeed config has its own."""
        ahead = min(sum(counts.largest_block), _LARGEST_BUCKET)
        ours = cls(min(counts.whole.trained, _LARGEST_BUCKET), ahead, 2 * ahead, ahead)
        file = distributed.deepspeed_config
        asked = read_deepspeed_json(file).get("zero_optimization", {}) if file else {}
        return ours._replace(**{key: int(asked[key]) for key in cls._fields if isinstance(asked.get(key), int | float)})


class Overhead(NamedTuple):
    """In bytes."""

    lasting: int = 0
    in_passes: int = 0
    """Beside the activations."""
    between_passes: int = 0
    casts_weights: bool = False
    """Whether trained weights reach their layers in the run's precision, so that autocast keeps no copies."""


def strategy_overhead(
    distributed: DistributedConfig, mesh: Mesh, counts: WeightCounts, itemsize: int, stored_size: float
) -> Overhead:
    """`itemsize` is that of the run's precision, and `stored_size` that of a block's frozen weights."""
    strategy, block = distributed.strategy, counts.largest_block
    if strategy == "fsdp2":
        # Beside the block in use: the next one, or this one's gradients and their fp32 copy for the reduction.
        gathered = int(block.frozen * stored_size) + block.trained * itemsize
        beside = max(gathered, block.trained * (itemsize + _FP32))
        return Overhead(0, sum(counts.outside_blocks) * itemsize + gathered + beside, casts_weights=True)
    if not strategy.startswith("zero"):
        return Overhead(between_passes=min(counts.whole.frozen * itemsize, _DDP_BROADCAST_BYTES) * (mesh.size > 1))
    buckets = ZeroBuckets.of(distributed, counts)
    bucket, own = buckets.reduce_bucket_size * _FP32, int(counts.whole.trained * mesh.shares(distributed).optimizer)
    if strategy != "zero3":
        # The masters are a copy even of fp32 weights, and new gradients are gathered apart from the accumulated ones.
        new = max(own * _FP32, bucket // 2) if strategy == "zero2" else 0
        return Overhead(own * _FP32, bucket + new, bucket + own * _FP32)
    live = min(buckets.stage3_max_live_parameters / sum(counts.whole), 1) * counts.whole.bytes(itemsize)
    return Overhead(bucket + counts.in_small_tensors.bytes(itemsize), int(live), min(own, _SUB_GROUP) * _FP32)
