"""FSDP2: weights, gradients and optimizer are sharded inside a node, and replicated across nodes.

It calls torch itself, since Accelerate's plugin falls back to DDP on CPU ranks without a word.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config
from trainer.errors import UsageError
from trainer.parallel.engines.base import Engine, Shares
from trainer.parallel.group import Group, connecting
from trainer.text import count

log = logging.getLogger(__name__)


class FsdpEngine(Engine):
    def __init__(self, control: ControlPlane, config: Config, group: Group) -> None:
        super().__init__(control, config, group)
        size = choose_shard_size(config.distributed.shard_size, control.ranks_by_node)
        copies = control.size // size
        with connecting(control):
            mesh = init_device_mesh(control.device.type, (copies, size), mesh_dim_names=("replicate", "shard"))
        for subgroup in mesh.get_all_groups():
            group.adopt(subgroup)
        self._mesh, self._sharing = mesh if copies > 1 else mesh["shard"], mesh.get_group("shard")
        self.shares = Shares(1 / size, 1 / size, 1 / size)
        log.info("Sharding %s of the model over %s each", count(copies, "copy", "copies"), count(size, "rank"))

    def place(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        # Inputs keep their dtypes: timesteps and sizes do not fit in 16 bits.
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._load_buffers(model)
        for unit in (*blocks, model):
            self._load(parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor))
            fully_shard(unit, mesh=self._mesh, mp_policy=precision)
        self.model = model

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        # Gradients are scattered inside the node after each pass, to save memory, and cross nodes only once.
        cast(FSDPModule, self.model).set_requires_all_reduce(last)
        yield

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        own = [cast(DTensor, gradient).to_local() for gradient in gradients]
        square = nn.utils.get_total_norm([shard for shard in own if shard.numel()]).to(self._control.device).square()
        dist.all_reduce(square, group=self._sharing)
        return square.sqrt()

    def _gathered(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _shard_like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        placements = cast(DTensor, parameter).placements
        return distribute_tensor(whole.to(self._control.device), self._mesh, placements, src_data_rank=None)


def choose_shard_size(asked: int | None, ranks_by_node: list[int]) -> int:
    ranks = sum(ranks_by_node)
    if asked and ranks % asked:
        raise UsageError(f"distributed.shard_size is {asked}, which does not divide the job's {count(ranks, 'rank')}.")
    # With unequal nodes, or one rank on each, only sharding over all of them saves memory on every rank.
    is_regular = len(set(ranks_by_node)) == 1 and ranks_by_node[0] > 1
    return asked or (ranks_by_node[0] if is_regular else ranks)
