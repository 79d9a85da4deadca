"""The process group, and the small collectives that are the same under every strategy."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from trainer import activity
from trainer.cluster.control_plane import Team
from trainer.errors import RunError

# The watchdog keeps the deadlines. The backends' own cannot tell a slow rank from a stuck one, and blame the waiting.
NO_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Group:
    team: Team
    on_host: dist.ProcessGroup | None = None
    """For values on the host, so that agreeing on one never waits for a GPU."""
    _all: list[dist.ProcessGroup] = field(default_factory=list)

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Put it under the watchdog. The groups that libraries make do not inherit the timeout."""
        group.set_timeout(NO_TIMEOUT)
        self._all.append(group)
        self.team.watch(list(self._all))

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
def process_group(team: Team, *, needed: bool) -> Iterator[Group]:
    if not needed:
        yield Group(team)
        return
    on_gpu = team.device.type == "cuda"
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder
    # torchrun sets this to 1, with which a rank aborts when another is lost, and would be taken for the culprit.
    if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1") == "1":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    with connecting(team):
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=team.store_for_process_group(),
            rank=team.rank,
            world_size=team.size,
            timeout=NO_TIMEOUT,
            device_id=team.device if on_gpu else None,  # creates NCCL's communicator now instead of in the first step
        )
        group = Group(team, dist.new_group(backend="gloo", timeout=NO_TIMEOUT) if on_gpu else None)
    try:
        for made in filter(None, (dist.group.WORLD, group.on_host)):
            group.adopt(made)
        yield group
    except BaseException:
        if team.size == 1:  # with several, it would wait for ranks that may be gone
            _destroy(team)
        raise
    _destroy(team)


@contextmanager
def connecting(team: Team) -> Iterator[None]:
    """For creating communicators, which NCCL's own timeout does not cover."""
    team.barrier()
    with activity.phase("connecting", is_ordinary=True):
        yield
        team.barrier()  # a rank that is still setting up may need the others, and a collective would hold them


def _destroy(team: Team) -> None:
    team.barrier()
    team.watch([])
    dist.destroy_process_group()
