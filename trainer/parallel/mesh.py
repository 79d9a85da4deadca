"""The device mesh: what each rank of a job holds, and which ranks train on different samples."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.config.schema import DistributedConfig


class Shares(NamedTuple):
    """The fraction of the weights, gradients and optimizer state that one device holds."""

    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Mesh:
    """replicate x shard x context, with context varying fastest. The first two make up the data-parallel group."""

    replicate: int = 1
    """Copies of the training state."""
    shard: int = 1
    """Data-parallel ranks over which ZeRO or FSDP2 shards one copy."""
    context: int = 1
    """Ranks that split each sample's tokens."""
    rank: int = 0

    @classmethod
    def for_training(cls, distributed: DistributedConfig, ranks_by_node: list[int], rank: int = 0) -> Self:
        """If the config's sizes do not divide the ranks, this is the next larger mesh. See `check_fits`."""
        ranks, context = sum(ranks_by_node), distributed.context_parallel
        sharded_over = context if distributed.strategy in ("auto", "ddp") else ranks
        if distributed.strategy == "fsdp2":
            # With unequal nodes, or one rank on each, only sharding over all of them saves memory on every rank.
            node = ranks_by_node[0]
            is_regular = len(set(ranks_by_node)) == 1 and node > 1 and node % context == 0
            sharded_over = distributed.shard_size or (node if is_regular else ranks)
        shard = math.ceil(sharded_over / context)
        return cls(math.ceil(ranks / shard / context), shard, context, rank)

    def check_fits(self, ranks: int) -> None:
        if ranks % self.context:
            raise UsageError(
                f"distributed.context_parallel is {self.context}, which does not divide the job's "
                f"{count(ranks, 'rank')}."
            )
        if self.size != ranks:
            raise UsageError(
                f"distributed.shard_size is {self.shard * self.context}, which does not divide the job's "
                f"{count(ranks, 'rank')}."
            )

    @property
    def size(self) -> int:
        return self.dp_size * self.context

    @property
    def dp_size(self) -> int:
        return self.replicate * self.shard

    @property
    def dp_rank(self) -> int:
        return self.rank // self.context

    @property
    def context_rank(self) -> int:
        return self.rank % self.context

    def sharded_over(self, distributed: DistributedConfig) -> int:
        """The ranks that hold one copy of the state between them. FSDP2 shards over the context ranks too."""
        return self.shard * (self.context if distributed.strategy == "fsdp2" else 1)

    def accumulation_steps(self, global_batch_size: int, batch_size: int) -> int:
        """The micro-batches that each rank runs in one optimizer step."""
        return math.ceil(global_batch_size / batch_size / self.dp_size)

    def shares(self, distributed: DistributedConfig) -> Shares:
        own = 1 / self.sharded_over(distributed)
        state = 0 if distributed.offload in ("optimizer", "all") else own
        weights = 0 if distributed.offload in ("weights", "all") else own
        partly = {"zero1": Shares(1, 1, state), "zero2": Shares(1, state, state)}
        return partly.get(distributed.strategy, Shares(weights, state, state))
