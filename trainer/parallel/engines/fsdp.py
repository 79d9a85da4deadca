"""FSDP2: weights, gradients and optimizer are sharded inside a node, and replicated across nodes.

It calls torch itself, since Accelerate's plugin falls back to DDP on CPU ranks without a word.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.base.devices import is_accelerator
from trainer.base.text import count
from trainer.config.schema import ResolvedConfig
from trainer.parallel.engines.base import Compress, Engine, kept_in_fp32, overwriting
from trainer.parallel.group import Group

log = logging.getLogger(__name__)


class FsdpEngine(Engine):
    gathers_weights = True

    def __init__(self, config: ResolvedConfig, group: Group) -> None:
        super().__init__(config, group)
        copies, size = group.mesh.replicate, group.mesh.sharded_over(config.distributed)
        mesh = group.device_mesh(replicate=copies, shard=size)
        self._device_mesh, self._sharing = mesh if copies > 1 else mesh["shard"], mesh.get_group("shard")
        self._replicas = mesh.get_group("replicate") if copies > 1 else None
        log.info("Sharding %s of the model over %s each", count(copies, "copy", "copies"), count(size, "rank"))

    def place(self, model: nn.Module, blocks: Sequence[nn.Module], compress: Compress) -> None:
        # Inputs keep their dtypes: timesteps and sizes do not fit in 16 bits.
        summed = torch.bfloat16 if self._sums_in_bf16 else torch.float32
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=summed, cast_forward_inputs=False)
        self._load_buffers(model)
        in_fp32 = kept_in_fp32(model)  # not sharded, since FSDP2 gathers all of a unit's weights in one dtype
        is_offloaded = self._config.distributed.offload == "all"
        offload = CPUOffloadPolicy(is_accelerator(self._control.device)) if is_offloaded else OffloadPolicy()
        for unit in (*blocks, model):
            compress(unit)
            unsharded = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
            # Quantised weights are bytes, and on the device already.
            self._load([parameter for parameter in unsharded if parameter.is_floating_point()], in_fp32)
            fully_shard(
                unit, mesh=self._device_mesh, mp_policy=precision, offload_policy=offload, ignored_params=in_fp32
            )
        self.model = model

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(optimizer)
        self._shard_over(self._sharing, self._replicas, [self._local(p).numel() for p in self._parameters])

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        # Gradients are scattered inside the node after each micro-batch, to save memory, and cross nodes only once.
        cast(FSDPModule, self.model).set_requires_all_reduce(last)
        yield

    def substituting(self, weights: Iterable[tuple[nn.Parameter, Tensor]]) -> AbstractContextManager[None]:
        shards = ((self._local(parameter), weight) for parameter, weight in weights)
        reshard = cast(FSDPModule, self.model).reshard  # the root stays gathered after a forward pass
        return overwriting(shards, reshard, self._control.device)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        own = map(self._local, gradients)
        square = super()._norm([shard for shard in own if shard.numel()]).to(self._control.device).square()
        dist.all_reduce(square, group=self._sharing)
        return square.sqrt()

    def _local(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor
