"""This process's rank and host, however it was started. It needs no torch, so a command knows its rank at once."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

from trainer.base.errors import UsageError
from trainer.cluster.ancestry import is_elastic
from trainer.cluster.schedulers import LOOPBACK, MPI_VARIABLES, Task, find_task, whole_number

SEPARATE_TASKS = "STEADYTUNE_SEPARATE_TASKS"
_TORCHRUN = "`torchrun --module trainer run …`"


@dataclass(frozen=True)
class Topology:
    rank: int
    world_size: int
    local_rank: int
    host: str
    master: tuple[str, int] | None = None
    """The address and port at which several ranks meet."""
    is_task: bool = False
    """Whether a scheduler started this very rank, and so may have hidden the other ranks' GPUs from it."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Take torch's variables if they are set, and the scheduler's for whatever they leave open."""
        given = {name: value for name, value in environment.items() if value}
        host = socket.gethostname()
        is_separate = given.get(SEPARATE_TASKS, "0") != "0"
        if is_separate and "LOCAL_RANK" not in given:
            return cls(0, 1, 0, host)
        task = None if is_separate else find_task(given)
        _check_pod_needs_no_torchrun(given)
        rank, world_size = _rank_and_size(given, task)
        is_task = task is not None and task.size == world_size
        local_rank = whole_number(given, "LOCAL_RANK", task.local_rank if task and is_task else 0)
        return cls(rank, world_size, local_rank, host, _master(given, task) if world_size > 1 else None, is_task)

    def gpu_index(self, visible_gpus: int) -> int:
        # Should several tasks see the same single GPU, the cluster check finds that out by its UUID.
        return 0 if self.is_task and visible_gpus == 1 else self.local_rank

    def exported(self, visible_gpus: int) -> AbstractContextManager[None]:
        """Set the variables as torchrun would, for the libraries and child processes that read them.

        Accelerate and DeepSpeed take LOCAL_RANK for the GPU's index, and would form a job of their own from MPI's.
        """
        variables: dict[str, object] = dict.fromkeys(name for names in MPI_VARIABLES for name in names)
        variables |= {"RANK": self.rank, "WORLD_SIZE": self.world_size}
        if self.master:
            variables |= {"MASTER_ADDR": self.master[0], "MASTER_PORT": self.master[1]}
            variables |= {"LOCAL_RANK": self.gpu_index(visible_gpus)}
        # The job chooses its interface later, and must not leave that choice to the process's next job.
        variables |= {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
        return _environment_with(variables)


def separate_tasks() -> AbstractContextManager[None]:
    """Within the block, each of a scheduler's tasks is a job of its own."""
    return _environment_with({SEPARATE_TASKS: 1})


def _rank_and_size(given: Mapping[str, str], task: Task | None) -> tuple[int, int]:
    size = whole_number(given, "WORLD_SIZE", task.size if task else 1)
    if {"RANK", "WORLD_SIZE"} <= set(given):  # on its own, RANK is as likely to be a script's name for the LoRA's
        rank = whole_number(given, "RANK") if size > 1 else 0
        if task:
            _check_tasks_are_joined(given, task, size)
    elif task:
        rank = task.rank
        if size != task.size:
            raise UsageError(f"WORLD_SIZE is {size}, but {task.scheduler} started {task.size} tasks. Unset WORLD_SIZE.")
    elif size > 1:
        raise UsageError(f"WORLD_SIZE is {size} but RANK is not set. Set it in each process, or unset WORLD_SIZE.")
    else:
        rank = 0
    if rank >= size:
        raise UsageError(
            f"There is no rank {rank} in a job of {size}, as ranks count from 0. Check RANK and WORLD_SIZE."
        )
    return rank, size


def _check_tasks_are_joined(given: Mapping[str, str], task: Task, world_size: int) -> None:
    nodes = given.get("GROUP_WORLD_SIZE") or given.get("CROSS_SIZE")  # from torchrun and from DeepSpeed's launcher
    if nodes == "1" and not is_elastic():
        cause = "the launcher in each takes itself for the only one"
        remedy = (
            "Run `steadytune run` without a launcher, in one task for each GPU. Or start one task on each node, and "
            "give torchrun --nnodes, --node-rank and --master-addr (accelerate: --num_machines, --machine_rank and "
            "--main_process_ip)."
        )
    elif nodes is None and world_size == 1:
        cause, remedy = "WORLD_SIZE is 1", "Unset RANK and WORLD_SIZE."
    else:
        return
    raise UsageError(
        f"{task.scheduler} started {task.size} tasks, but {cause}, so each would train alone. {remedy} "
        f"If they are meant to be separate runs, set {SEPARATE_TASKS}=1."
    )


def _check_pod_needs_no_torchrun(given: Mapping[str, str]) -> None:
    if "LOCAL_RANK" in given:
        return
    nodes, per_node = given.get("PET_NNODES", "1"), given.get("PET_NPROC_PER_NODE", "auto")
    if ":" in nodes or (nodes != "1" and not {"PET_NODE_RANK", "RANK"} & set(given)):
        asked = f"PET_NNODES is {nodes}, and only torchrun can number such pods"
    elif per_node.isdecimal() and int(per_node) > 1:
        asked = f"PET_NPROC_PER_NODE asks for {per_node} ranks in this pod, but one process was started"
    else:
        return
    raise UsageError(f"{asked}. Make the pod's command {_TORCHRUN}, which reads the PET_ variables.")


def _master(given: Mapping[str, str], task: Task | None) -> tuple[str, int]:
    host = given.get("MASTER_ADDR")
    if task and task.spans_hosts and host == LOOPBACK and "RANK" not in given:
        host = None  # the default of `accelerate launch`
    host = host or (task.first_host if task else None)
    if not host:
        how = " (Open MPI: `mpirun -x MASTER_ADDR=HOST`; MPICH and Intel MPI: `-genv MASTER_ADDR HOST`)"
        raise UsageError(
            "The ranks do not know where to meet. Set MASTER_ADDR in each, to the name under which the others reach "
            f"rank 0's host{how if task and task.scheduler == 'mpirun' else ''}."
        )
    port = whole_number(given, "MASTER_PORT", task.port if task else 0)
    if not 0 < port < 1 << 16:
        raise UsageError(f"Set MASTER_PORT in each rank, to a port that is free on {host}, such as 29500.")
    return host, port


@contextmanager
def _environment_with(variables: Mapping[str, object]) -> Iterator[None]:
    """Set variables for the length of the block. None removes one."""

    def apply(values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = str(value)

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
