"""The process group, and the small collectives that are the same under every strategy."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.cluster.network import choose_interface
from trainer.cluster.team import Team
from trainer.config.schema import DistributedConfig
from trainer.errors import RunError


@dataclass(frozen=True)
class Group:
    team: Team
    timeout: timedelta
    on_host: dist.ProcessGroup | None = None
    """For values on the host, so that agreeing on one never waits for a GPU."""

    def adopt(self, subgroup: dist.ProcessGroup) -> None:
        """The libraries make groups of their own, which do not inherit the timeout."""
        subgroup.set_timeout(self.timeout)

    def sum(self, values: Tensor) -> Tensor:
        if self.team.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def largest(self, value: int) -> int:
        if self.team.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.on_host)
        return int(shared)

    def leaders_bytes(self, read: Callable[[], bytes]) -> bytes:
        """What `read` gives on the leader, on every rank. The others wait for it outside the collective."""
        team = self.team
        data = read() if team.leads else b""
        if team.size == 1:
            return data
        size, checksum = team.poll((len(data), zlib.crc32(data)), tuple[int, int])[0]
        if size == 0:
            return b""
        tensor = torch.frombuffer(bytearray(data) if team.leads else bytearray(size), dtype=torch.uint8).to(team.device)
        dist.broadcast(tensor, 0)
        data = data if team.leads else tensor.cpu().numpy().tobytes()
        if zlib.crc32(data) != checksum:
            raise RunError(f"Data from rank 0 arrived damaged at rank {team.me}. Check the network and the GPUs.")
        return data


@contextmanager
def process_group(team: Team, limits: DistributedConfig, *, needed: bool) -> Iterator[Group]:
    timeout = timedelta(seconds=limits.timeout)
    if not needed:
        yield Group(team, timeout)
        return
    on_gpu = team.device.type == "cuda"
    choose_interface(team.me.address, [member.address for member in team.members])
    team.barrier()
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=team.store_for_process_group(),
        rank=team.rank,
        world_size=team.size,
        timeout=timeout,
        device_id=team.device if on_gpu else None,  # creates NCCL's communicator now instead of in the first step
    )
    try:
        group = Group(team, timeout, dist.new_group(backend="gloo", timeout=timeout) if on_gpu else None)
        team.barrier()  # a rank that is still setting up may need the others, and a collective would hold them
        yield group
    except BaseException:
        if team.size == 1:  # with several, it would wait for ranks that may be gone
            dist.destroy_process_group()
        raise
    team.barrier()
    dist.destroy_process_group()
