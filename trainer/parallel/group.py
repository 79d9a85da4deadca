"""The process group, and the small collectives that are the same under every strategy."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.base import activity
from trainer.base.devices import collective_backend, is_accelerator
from trainer.base.errors import RunError
from trainer.cluster.control_plane import ControlPlane
from trainer.config.schema import DistributedConfig
from trainer.parallel.mesh import Mesh

# The watchdog keeps the deadlines. The backends' own cannot tell a slow rank from a stuck one, and blame the waiting,
# so they are only a backstop, at this many times the watchdog's longest.
_BACKSTOP = 10
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@dataclass(frozen=True)
class Group:
    control: ControlPlane
    mesh: Mesh
    on_host: dist.ProcessGroup | None = None
    """A gloo group for values on the host, so that agreeing on one never waits for a GPU."""
    _all: list[dist.ProcessGroup] = field(default_factory=list)

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Put a process group under the watchdog. Those that libraries create do not inherit the timeout."""
        group.set_timeout(_backstop(self.control.limits))
        self._all.append(group)
        self.control.watch(list(self._all))

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """Create torch's process groups for these dimensions of the mesh, under the watchdog."""
        with connecting(self.control):
            mesh = init_device_mesh(self.control.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            self.adopt(group)
        return mesh

    @property
    def world(self) -> dist.ProcessGroup | None:
        """All the ranks, if there are several."""
        return dist.group.WORLD if self.control.size > 1 else None

    @cached_property
    def context(self) -> dist.ProcessGroup | None:
        """The ranks that share this one's samples, if any do. Every rank asks for it at the same point."""
        if self.mesh.context == 1:
            return None
        return self.device_mesh(data=self.mesh.dp_size, context=self.mesh.context).get_group("context")

    def pair(self, first: int, second: int) -> dist.ProcessGroup:
        """A group for sends between two ranks, which the watchdog does not count. Every rank calls this."""
        return dist.new_group([first, second], timeout=_backstop(self.control.limits))

    def sum_over_samples(self, values: Tensor) -> Tensor:
        """The sum over the data-parallel ranks, of values that are equal on the ranks that share a sample."""
        return self.sum(values) / self.mesh.context

    def sum(self, values: Tensor) -> Tensor:
        if self.control.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def largest(self, value: int) -> int:
        if self.control.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.on_host)
        return int(shared)

    def broadcast_bytes(self, read: Callable[[], bytes]) -> bytes:
        """Broadcast the bytes that `read` gives on rank 0. The others wait for them outside the collective."""
        control = self.control
        data = read() if control.is_rank0 else b""
        if control.size == 1:
            return data
        size, checksum = control.all_gather((len(data), zlib.crc32(data)), tuple[int, int])[0]
        if size == 0:
            return b""
        tensor = torch.frombuffer(bytearray(data if control.is_rank0 else size), dtype=torch.uint8).to(control.device)
        dist.broadcast(tensor, 0)
        data = data if control.is_rank0 else tensor.cpu().numpy().tobytes()
        if zlib.crc32(data) != checksum:
            raise RunError(f"Data from rank 0 arrived damaged at rank {control.me}. Check the network and the GPUs.")
        return data


@contextmanager
def process_group(control: ControlPlane, mesh: Mesh, *, needed: bool) -> Iterator[Group]:
    if not needed:
        yield Group(control, mesh)
        return
    on_gpu, timeout = is_accelerator(control.device), _backstop(control.limits)
    configure_nccl(control.limits)
    with connecting(control):
        dist.init_process_group(
            collective_backend(control.device),
            store=control.store_for_process_group(),
            rank=control.rank,
            world_size=control.size,
            timeout=timeout,
            device_id=control.device if on_gpu else None,  # creates NCCL's communicator now, not in the first step
        )
        _list_ranks(control)
        group = Group(control, mesh, dist.new_group(backend="gloo", timeout=timeout) if on_gpu else None)
    try:
        for made in filter(None, (dist.group.WORLD, group.on_host)):
            group.adopt(made)
        yield group
    except BaseException:
        if control.size == 1:  # with several, it would wait for ranks that may be gone
            _destroy(control)
        raise
    _destroy(control)


@contextmanager
def connecting(control: ControlPlane) -> Iterator[None]:
    """Wraps the creation of communicators, which NCCL's own timeout does not cover."""
    control.barrier()
    with activity.phase("connecting", uses_step_timeout=True):
        yield
        control.barrier()  # a rank that is still setting up may need the others, and a collective would hold them


def aborts_collectives() -> bool:
    """Whether torch aborts a failed NCCL collective, after which the GPU goes on with whatever the buffer holds."""
    return os.environ[_ERROR_HANDLING] == "2"


def _list_ranks(control: ControlPlane) -> None:
    """torch lists the ranks of a process's first group only, and crashes when a mesh splits that of a later run."""
    assert dist.group.WORLD
    dist.group.WORLD._get_backend(control.device).options.global_ranks_in_group = list(range(control.size))


def _backstop(limits: DistributedConfig) -> timedelta:
    return timedelta(seconds=_BACKSTOP * max(limits.timeout, limits.stall_timeout, limits.heartbeat_timeout))


def configure_nccl(limits: DistributedConfig) -> None:
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder
    # After an error or a timeout, 3 ends the process and leaves the collective unfinished. torchrun's 1 aborts it.
    if os.environ.get(_ERROR_HANDLING, "1") == "1":
        os.environ[_ERROR_HANDLING] = "3"
    # torch first sleeps this long, in which the watchdog names the culprit and saves the last step. Some versions sleep
    # four times as long, which delays nothing, since the watchdog ends the process itself.
    seconds = limits.heartbeat_timeout + limits.rescue_timeout + 60
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", str(round(seconds * 1000)))


def _destroy(control: ControlPlane) -> None:
    control.barrier()
    control.watch([])
    dist.destroy_process_group()
