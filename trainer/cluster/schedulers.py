"""The variables with which Slurm, MPI and Kubeflow tell a process that it is one of several tasks."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trainer.base.errors import UsageError
from trainer.cluster.ancestry import is_in_batch_script, launcher_environment

LOOPBACK = "127.0.0.1"
_TORCH_PORT = 29500
_PORTS = range(20000, 29000)  # below torch's default and Linux's ephemeral ports

MPI_VARIABLES = (  # rank, size, local rank, local size
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


@dataclass(frozen=True)
class Task:
    """One of the copies of a command that a scheduler has started. The command is a rank, or a launcher of ranks."""

    scheduler: str
    rank: int
    size: int
    local_rank: int = 0
    spans_hosts: bool = False
    """Whether the tasks are known to be on several hosts."""
    first_host: str | None = None
    """The address of task 0's host, if the scheduler gives it away."""
    port: int = _TORCH_PORT


def find_task(environment: Mapping[str, str]) -> Task | None:
    """The task that this process belongs to, if there are several. MPI goes first, as it may run inside the others."""
    tasks = (read(environment) for read in (_mpi_task, _slurm_task, _kubeflow_task, _pod_task))
    return next((task for task in tasks if task and task.size > 1), None)


def whole_number(environment: Mapping[str, str], name: str, default: int = 0) -> int:
    value = environment.get(name, str(default)).strip()
    if not value.isdecimal():
        raise UsageError(f"{name} is {value!r}, but should be a whole number. Correct it or unset it.")
    return int(value)


def _mpi_task(environment: Mapping[str, str]) -> Task | None:
    for names in MPI_VARIABLES:
        if names[0] not in environment:
            continue
        rank, size, local_rank, local_size = (whole_number(environment, name) for name in names)
        if names[2] not in environment and (slurm := _slurm_task(environment)) and slurm.size == size:
            return slurm  # `srun --mpi=pmi2` sets PMI's rank and size too
        job = environment.get("PMIX_NAMESPACE")
        host, port = LOOPBACK if local_size == size else None, _port_of(job) if job else _TORCH_PORT
        return Task("mpirun", rank, size, local_rank, 0 < local_size < size, host, port)
    return None


def _slurm_task(environment: Mapping[str, str]) -> Task | None:
    # A batch script and salloc's shell have SLURM_NTASKS and a rank too, but only the tasks of srun have a step's size.
    if not {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= set(environment):
        return None
    if _is_typed_into_srun(environment) or is_in_batch_script():  # one submitted from a task inherits its variables
        return None
    rank, size, local_rank = (
        whole_number(environment, name) for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    )
    hosts = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    spans_hosts = whole_number(environment, "SLURM_STEP_NUM_NODES", whole_number(environment, "SLURM_NNODES", 1)) > 1
    host = (hosts and _first_of(hosts)) if spans_hosts else LOOPBACK
    step = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    return Task("srun", rank, size, local_rank, spans_hosts, host, _port_of(step))


def _is_typed_into_srun(environment: Mapping[str, str]) -> bool:
    """Whether this process comes from the shell of `srun --pty bash`, whose other tasks have long ended."""
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    # An srun inside that shell passes the variable on, but its tasks have no terminal.
    with suppress(KeyError, psutil.Error):
        task = psutil.Process(int(environment["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _first_of(hosts: str) -> str:
    """The first name in one of Slurm's host lists, such as `gpu07` in `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _kubeflow_task(environment: Mapping[str, str]) -> Task | None:
    """The operator describes its pods by defaults for torchrun's flags. Elastic ones, with MIN:MAX, have no number."""
    if "PET_NODE_RANK" not in environment or ":" in environment.get("PET_NNODES", ":"):
        return None
    rank, size = whole_number(environment, "PET_NODE_RANK"), whole_number(environment, "PET_NNODES")
    host, port = environment.get("PET_MASTER_ADDR"), whole_number(environment, "PET_MASTER_PORT", _TORCH_PORT)
    return Task("Kubeflow", rank, size, spans_hosts=True, first_host=host, port=port)


def _pod_task(environment: Mapping[str, str]) -> Task | None:
    """Other operators number their pods by RANK and WORLD_SIZE alone, which a launcher for one node overwrites."""
    if "KUBERNETES_SERVICE_HOST" not in environment or environment.get("GROUP_WORLD_SIZE") != "1":
        return None
    pod = launcher_environment()
    rank, size = pod.get("RANK", ""), pod.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        return None
    return Task("Kubernetes", int(rank), int(size), spans_hosts=True)


def _port_of(job: str) -> int:
    """A port that a job's tasks agree on, and that another job on the same host is unlikely to have."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
