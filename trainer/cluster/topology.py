"""This process's rank and the size of its job, whether a launcher, Slurm, MPI or Kubernetes has started it.

The module imports no torch, so that a command knows its rank at once.
"""

import os
import re
import socket
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import psutil

from trainer.base.errors import UsageError

SEPARATE_TASKS = "STEADYTUNE_SEPARATE_TASKS"
"""The variable that makes each of a scheduler's tasks a job of its own, as a sweep needs."""

_LOOPBACK = "127.0.0.1"
_TORCH_PORT = 29500
_JOB_PORTS = range(20000, 29000)  # below torch's default and Linux's ephemeral ports
_HIGHEST_PORT = 65535

Environment = Mapping[str, str]


class _MpiVariables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


_MPI_VARIABLES = (
    _MpiVariables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _MpiVariables(
        "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
    ),
    _MpiVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


@dataclass(frozen=True)
class Topology:
    """This process's place in its job."""

    rank: int
    world_size: int
    local_rank: int
    host: str
    master: tuple[str, int] | None = None
    """The address and port at which the ranks meet. None in a job of one rank."""
    is_task: bool = False
    """Whether a scheduler started this very rank, and so may have hidden the other ranks' GPUs from it."""

    @classmethod
    def from_environment(cls, environment: Environment = os.environ) -> Self:
        """Take torch's variables if they are set, and the scheduler's for whatever they leave open."""
        environment = {name: value for name, value in environment.items() if value}
        host = socket.gethostname()
        is_separate = environment.get(SEPARATE_TASKS, "0") != "0"
        if is_separate and "LOCAL_RANK" not in environment:
            return cls(rank=0, world_size=1, local_rank=0, host=host)

        task = None if is_separate else _find_task(environment)
        _check_pod_needs_no_torchrun(environment)
        rank, world_size = _rank_and_size(environment, task)
        is_task = task is not None and task.size == world_size
        default_local_rank = task.local_rank if task and is_task else 0
        local_rank = _whole_number(environment, "LOCAL_RANK", default_local_rank)
        master = _master(environment, task) if world_size > 1 else None
        return cls(rank, world_size, local_rank, host, master, is_task)

    def gpu_index(self, visible_gpus: int) -> int:
        """The number of this rank's GPU: its local rank, or 0 if a scheduler shows it only its own GPU."""
        # Should several tasks see the same single GPU, the cluster check finds that out by its UUID.
        if self.is_task and visible_gpus == 1:
            return 0
        return self.local_rank

    def exported(self, visible_gpus: int) -> AbstractContextManager[None]:
        """Inside the block, the variables are set as torchrun would set them, for libraries and child processes."""
        variables: dict[str, object] = {"RANK": self.rank, "WORLD_SIZE": self.world_size}
        for names in _MPI_VARIABLES:  # Accelerate and DeepSpeed would form a job of their own from these
            variables |= dict.fromkeys(names, None)
        if self.master:
            variables["MASTER_ADDR"], variables["MASTER_PORT"] = self.master
            variables["LOCAL_RANK"] = self.gpu_index(visible_gpus)  # the libraries take it for the GPU's index
        # The job chooses its interface later, and must not leave that choice to the process's next job.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            variables[name] = os.environ.get(name)
        return _environment_with(variables)


def separate_tasks() -> AbstractContextManager[None]:
    """Inside the block, each of a scheduler's tasks is a job of its own."""
    return _environment_with({SEPARATE_TASKS: 1})


def is_elastic() -> bool:
    """Whether torchrun has `--nnodes=MIN:MAX`, so that the job may rightly be down to one node."""
    return ":" in os.environ.get("PET_NNODES", "") or find_ancestor(r"--nnodes[= ]\d+:\d+") is not None


def find_ancestor(pattern: str) -> psutil.Process | None:
    """The nearest process above this one whose command line matches the regular expression."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if re.search(pattern, " ".join(process.cmdline())):
                return process
    return None


@dataclass(frozen=True)
class _SchedulerTask:
    """One of the copies of a command that a scheduler has started. The command is a rank, or a launcher of ranks."""

    scheduler: str
    rank: int
    size: int
    local_rank: int = 0
    spans_hosts: bool = False
    """Whether the tasks are known to be on several hosts."""
    first_host: str | None = None
    """The address of task 0's host, if the scheduler's variables tell it."""
    port: int = _TORCH_PORT


def _rank_and_size(environment: Environment, task: _SchedulerTask | None) -> tuple[int, int]:
    size = _whole_number(environment, "WORLD_SIZE", task.size if task else 1)
    # Without WORLD_SIZE, RANK is as likely to be a script's name for the rank of a LoRA.
    if "RANK" in environment and "WORLD_SIZE" in environment:
        rank = _whole_number(environment, "RANK") if size > 1 else 0
        if task:
            _check_tasks_are_joined(environment, task, size)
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


def _master(environment: Environment, task: _SchedulerTask | None) -> tuple[str, int]:
    host = environment.get("MASTER_ADDR")
    if task and task.spans_hosts and host == _LOOPBACK and "RANK" not in environment:
        host = None  # it is only the default of `accelerate launch`
    if task and not host:
        host = task.first_host
    if not host:
        how = ""
        if task and task.scheduler == "mpirun":
            how = " (Open MPI: `mpirun -x MASTER_ADDR=HOST`; MPICH and Intel MPI: `-genv MASTER_ADDR HOST`)"
        raise UsageError(
            "The ranks do not know where to meet. Set MASTER_ADDR in each, to the name under which the others reach "
            f"rank 0's host{how}."
        )
    port = _whole_number(environment, "MASTER_PORT", task.port if task else 0)
    if not 0 < port <= _HIGHEST_PORT:
        raise UsageError(f"Set MASTER_PORT in each rank, to a port that is free on {host}, such as 29500.")
    return host, port


def _check_tasks_are_joined(environment: Environment, task: _SchedulerTask, world_size: int) -> None:
    """Refuse a start such as `srun -n 2 torchrun --standalone`, in which each task would train alone."""
    nodes = environment.get("GROUP_WORLD_SIZE") or environment.get("CROSS_SIZE")  # torchrun's, and DeepSpeed's
    if nodes == "1" and not is_elastic():
        cause = "the launcher in each takes itself for the only one"
        remedy = (
            "Run `steadytune run` without a launcher, in one task for each GPU. Or start one task on each node, and "
            "give torchrun --nnodes, --node-rank and --master-addr (accelerate: --num_machines, --machine_rank and "
            "--main_process_ip)."
        )
    elif nodes is None and world_size == 1:
        cause = "WORLD_SIZE is 1"
        remedy = "Unset RANK and WORLD_SIZE."
    else:
        return
    raise UsageError(
        f"{task.scheduler} started {task.size} tasks, but {cause}, so each would train alone. {remedy} "
        f"If they are meant to be separate runs, set {SEPARATE_TASKS}=1."
    )


def _check_pod_needs_no_torchrun(environment: Environment) -> None:
    """Refuse a plain process in a Kubeflow pod whose PET_ variables ask for what only torchrun can start."""
    if "LOCAL_RANK" in environment:  # a launcher has started this process
        return
    nodes = environment.get("PET_NNODES", "1")
    ranks_per_node = environment.get("PET_NPROC_PER_NODE", "auto")
    is_numbered = "PET_NODE_RANK" in environment or "RANK" in environment
    if ":" in nodes or (nodes != "1" and not is_numbered):
        problem = f"PET_NNODES is {nodes}, and only torchrun can number such pods"
    elif ranks_per_node.isdecimal() and int(ranks_per_node) > 1:
        problem = f"PET_NPROC_PER_NODE asks for {ranks_per_node} ranks in this pod, but one process was started"
    else:
        return
    raise UsageError(
        f"{problem}. Make the pod's command `torchrun --module trainer run …`, which reads the PET_ variables."
    )


def _find_task(environment: Environment) -> _SchedulerTask | None:
    """The scheduler's task that this process belongs to, if the scheduler has started several."""
    for read_task in (_mpi_task, _slurm_task, _kubeflow_task, _pod_task):  # MPI first: it may run inside the others
        task = read_task(environment)
        if task and task.size > 1:
            return task
    return None


def _mpi_task(environment: Environment) -> _SchedulerTask | None:
    names = next((names for names in _MPI_VARIABLES if names.rank in environment), None)
    if names is None:
        return None
    rank = _whole_number(environment, names.rank)
    size = _whole_number(environment, names.size)
    local_rank = _whole_number(environment, names.local_rank)
    local_size = _whole_number(environment, names.local_size)
    if names.local_rank not in environment:  # `srun --mpi=pmi2` sets PMI's rank and size too
        slurm_task = _slurm_task(environment)
        if slurm_task and slurm_task.size == size:
            return slurm_task
    job_name = environment.get("PMIX_NAMESPACE")
    return _SchedulerTask(
        "mpirun",
        rank,
        size,
        local_rank,
        spans_hosts=0 < local_size < size,
        first_host=_LOOPBACK if local_size == size else None,
        port=_port_of(job_name) if job_name else _TORCH_PORT,
    )


def _slurm_task(environment: Environment) -> _SchedulerTask | None:
    # A batch script and salloc's shell have SLURM_NTASKS and a rank too, but only the tasks of srun have a step's size.
    if "SLURM_PROCID" not in environment or "SLURM_STEP_NUM_TASKS" not in environment:
        return None
    # A batch script that was submitted from a task inherits that task's variables.
    if _is_typed_into_srun(environment) or _is_in_batch_script():
        return None
    rank = _whole_number(environment, "SLURM_PROCID")
    size = _whole_number(environment, "SLURM_STEP_NUM_TASKS")
    local_rank = _whole_number(environment, "SLURM_LOCALID")
    job_nodes = _whole_number(environment, "SLURM_NNODES", 1)
    spans_hosts = _whole_number(environment, "SLURM_STEP_NUM_NODES", job_nodes) > 1
    first_host = _first_slurm_host(environment) if spans_hosts else _LOOPBACK
    step_name = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    return _SchedulerTask("srun", rank, size, local_rank, spans_hosts, first_host, _port_of(step_name))


def _is_in_batch_script() -> bool:
    """Whether Slurm runs this process as part of a batch script, and not as a task of srun."""
    return find_ancestor(r"^slurmstepd: \[\d+\.batch") is not None


def _is_typed_into_srun(environment: Environment) -> bool:
    """Whether this process comes from the shell of `srun --pty bash`, whose other tasks have long ended."""
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    # An srun inside that shell passes the variable on, but its tasks have no terminal.
    with suppress(KeyError, psutil.Error):
        task_process = psutil.Process(int(environment["SLURM_TASK_PID"]))
        return task_process.pid != os.getpid() and task_process.terminal() is not None
    return True


def _first_slurm_host(environment: Environment) -> str | None:
    """The first name in Slurm's list of hosts, such as `gpu07` in `gpu[07-09,12],cpu1`."""
    hosts = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    if not hosts:
        return None
    without_ranges = re.sub(r"\[(\w+)[^]]*]", r"\1", hosts)
    return without_ranges.partition(",")[0]


def _kubeflow_task(environment: Environment) -> _SchedulerTask | None:
    """Kubeflow's operator describes a pod by the PET_ variables, which are the defaults of torchrun's flags."""
    if "PET_NODE_RANK" not in environment or "PET_NNODES" not in environment:
        return None
    if ":" in environment["PET_NNODES"]:  # the pods of an elastic job have no fixed numbers
        return None
    return _SchedulerTask(
        "Kubeflow",
        rank=_whole_number(environment, "PET_NODE_RANK"),
        size=_whole_number(environment, "PET_NNODES"),
        spans_hosts=True,
        first_host=environment.get("PET_MASTER_ADDR"),
        port=_whole_number(environment, "PET_MASTER_PORT", _TORCH_PORT),
    )


def _pod_task(environment: Environment) -> _SchedulerTask | None:
    """Other operators number their pods by RANK and WORLD_SIZE alone, which a launcher for one node overwrites."""
    if "KUBERNETES_SERVICE_HOST" not in environment or environment.get("GROUP_WORLD_SIZE") != "1":
        return None
    pod_environment = _launcher_environment()
    rank = pod_environment.get("RANK", "")
    size = pod_environment.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        return None
    return _SchedulerTask("Kubernetes", int(rank), int(size), spans_hosts=True)


def _launcher_environment() -> Environment:
    """The variables with which this rank's launcher was started, before it set its own."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            environment = process.environ()
            if "LOCAL_RANK" not in environment:
                return environment
    return {}


def _port_of(job_name: str) -> int:
    """A port that a job's tasks agree on, and that another job on the same host is unlikely to have."""
    return _JOB_PORTS[zlib.crc32(job_name.encode()) % len(_JOB_PORTS)]


def _whole_number(environment: Environment, name: str, default: int = 0) -> int:
    value = environment.get(name, str(default)).strip()
    if not value.isdecimal():
        raise UsageError(f"{name} is {value!r}, but should be a whole number. Correct it or unset it.")
    return int(value)


@contextmanager
def _environment_with(variables: Mapping[str, object]) -> Iterator[None]:
    """Set environment variables for the length of the block. A value of None removes the variable."""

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
