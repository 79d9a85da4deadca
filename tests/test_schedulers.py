"""The tasks of srun, mpirun and Kubeflow form one job, or are refused."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest
import yaml

from tests.processes import BIN, ROOT, ForkedJob, Job, free_port, steadytune
from tests.projects import Project, assert_same_training, rarely, sets
from trainer import UsageError
from trainer.cluster.topology import Topology

LOCAL = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
BATCH_SCRIPT = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_NNODES": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SHORT = ("train.steps=4", "train.global_batch_size=4")
PRINT_TOPOLOGY = (sys.executable, "-c", "from trainer.cluster.topology import *; print(Topology.from_environment())")


def srun(rank, size=2, nodes=1, job=None):
    """The variables of Slurm 22.05."""
    return BATCH_SCRIPT | {
        "SLURM_JOB_ID": job or os.getpid(),
        "SLURM_JOB_NODELIST": "gpu[01-09]",
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": "gpu[07-08,12],cpu1" if nodes > 1 else "gpu07",
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank % (size // nodes),
    }


def open_mpi(rank, size=2, nodes=1):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % (size // nodes), "LOCAL_SIZE": size // nodes}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()} | {"PMIX_NAMESPACE": os.getpid()}


def mpich(rank, size=2, nodes=1):
    per_node = size // nodes
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank % per_node, "MPI_LOCALNRANKS": per_node}


def train_job_pod(rank, port=23456, address="master-0"):
    return {"PET_NNODES": 2, "PET_NODE_RANK": rank, "PET_MASTER_ADDR": address, "PET_MASTER_PORT": port}


def pytorch_job_pod(rank, port=23456, address="master-0"):
    return train_job_pod(rank) | {"WORLD_SIZE": 2, "RANK": rank, "MASTER_ADDR": address, "MASTER_PORT": port}


def torchrun(rank, size, nodes):
    return LOCAL | {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % (size // nodes), "GROUP_WORLD_SIZE": nodes}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


def topology(variables):
    return Topology.from_environment(as_text(variables))


def finish_tasks(command, variables_of, status=0):
    with ExitStack() as stack:
        jobs = [stack.enter_context(ForkedJob(command(rank), as_text(variables_of(rank)))) for rank in range(2)]
        return [job.finish(status, deadline=120) for job in jobs]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, model, photos):
    """A short run of one process, which has filled its cache."""
    project = Project(tmp_path_factory.mktemp("alone"), model, photos).set(*SHORT)
    project.train()
    return project


@pytest.fixture
def like_alone(tmp_path, alone):
    """The same run, yet to be started, into an output of its own."""
    return Project(tmp_path, alone.model, alone.photos, cache=alone.cache).set(*SHORT)


PLACES = {
    "srun": (srun(1), (1, 2, 1, "127.0.0.1")),
    "srun on two nodes": (srun(6, 8, 2), (6, 8, 2, "gpu07")),
    "srun --mpi=pmi2": (srun(6, 8, 2) | {"PMI_RANK": 6, "PMI_SIZE": 8}, (6, 8, 2, "gpu07")),
    "srun with the script's own variables": (srun(6, 8, 2) | {"WORLD_SIZE": 8, "MASTER_ADDR": "a"}, (6, 8, 2, "a")),
    "srun with accelerate's default address": (srun(6, 8, 2) | LOCAL, (6, 8, 2, "gpu07")),
    "srun with a LoRA's rank": (srun(1) | {"RANK": 16}, (1, 2, 1, "127.0.0.1")),
    "srun torchrun --nnodes 2": (srun(1, 2, 2) | torchrun(11, 16, 2), (11, 16, 3, "127.0.0.1")),
    "srun -n 1 torchrun": (srun(0, 1) | torchrun(3, 4, 1), (3, 4, 3, "127.0.0.1")),
    "Open MPI": (open_mpi(1), (1, 2, 1, "127.0.0.1")),
    "Open MPI inside Slurm": (srun(0, 2, 2) | open_mpi(6, 8, 2) | {"MASTER_ADDR": "a"}, (6, 8, 2, "a")),
    "MPICH": (mpich(3, 4, 2) | {"MASTER_ADDR": "a"}, (3, 4, 1, "a")),
    "a PyTorchJob": (pytorch_job_pod(1), (1, 2, 0, "master-0")),
    "a TrainJob": (train_job_pod(1) | {"PET_NPROC_PER_NODE": "auto"}, (1, 2, 0, "master-0")),
    "torchrun in a pod": (train_job_pod(1) | {"PET_NPROC_PER_NODE": 8} | torchrun(9, 16, 2), (9, 16, 1, "127.0.0.1")),
    "only RANK and WORLD_SIZE": (LOCAL | {"RANK": 1, "WORLD_SIZE": 2}, (1, 2, 0, "127.0.0.1")),
    "a batch script": (BATCH_SCRIPT, (0, 1, 0, None)),
    "srun -n 1": (srun(0, 1), (0, 1, 0, None)),
    "the shell of srun --pty": (srun(0, 4) | {"SLURM_PTY_PORT": 1}, (0, 1, 0, None)),
    "srun inside that shell": (srun(0) | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": os.getpid()}, (0, 2, 0, "127.0.0.1")),
    "separate tasks": (srun(1) | {"STEADYTUNE_SEPARATE_TASKS": 1}, (0, 1, 0, None)),
    "separate torchruns": (srun(1) | torchrun(1, 2, 1) | {"STEADYTUNE_SEPARATE_TASKS": 1}, (1, 2, 1, "127.0.0.1")),
    "empty variables": ({"WORLD_SIZE": "", "RANK": ""}, (0, 1, 0, None)),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_process_finds_its_place(name):
    variables, expected = PLACES[name]
    found = topology(variables)
    assert (found.rank, found.world_size, found.local_rank, found.master and found.master[0]) == expected


def test_the_tasks_of_a_step_share_a_port_that_other_steps_and_jobs_do_not():
    tasks = (srun(0, job=7), srun(1, job=7), srun(0, job=8), srun(0, job=7) | {"SLURM_STEP_ID": 1})
    first, second, *others = (topology(task).master for task in tasks)
    assert first == second
    assert len({first, *others}) == 3
    assert topology(srun(0) | {"MASTER_PORT": 1234}).master == ("127.0.0.1", 1234)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (srun(1, 4) | torchrun(0, 8, 1), "srun started 4 tasks, .* each would train alone.* --node-rank"),
        (open_mpi(1) | torchrun(0, 1, 1), "mpirun started 2 tasks, .* each would train alone"),
        (srun(1) | LOCAL | {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "CROSS_SIZE": 1}, "each would train alone"),
        (train_job_pod(1) | torchrun(0, 8, 1), "Kubeflow started 2 tasks"),
        (open_mpi(1) | {"RANK": 0, "WORLD_SIZE": 1}, "WORLD_SIZE is 1, .* Unset RANK and WORLD_SIZE"),
        (srun(1, 8, 2) | {"WORLD_SIZE": 2}, "WORLD_SIZE is 2, but srun started 8 tasks"),
        (open_mpi(1, 4, 2), "mpirun -x MASTER_ADDR=HOST"),
        (mpich(1, 4, 2) | LOCAL, "-genv MASTER_ADDR HOST"),
        (pytorch_job_pod(1) | {"WORLD_SIZE": 16, "PET_NPROC_PER_NODE": 8}, "8 ranks in this pod.* `torchrun --module"),
        ({"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "c10d"}, "PET_NNODES is 1:4.* `torchrun --module"),
        ({"WORLD_SIZE": 2}, "RANK is not set"),
        ({"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": "a"}, "Set MASTER_PORT"),
        (LOCAL | {"WORLD_SIZE": 2, "RANK": 2}, "no rank 2 in a job of 2"),
        ({"WORLD_SIZE": "$GPUS"}, r"WORLD_SIZE is '\$GPUS', but should be a whole number"),
    ],
)
def test_what_cannot_become_one_job_is_refused(variables, message):
    with pytest.raises(UsageError, match=message):
        topology(variables)


def test_a_refusal_reaches_the_user_as_a_message(project):
    job = steadytune("run", "--config", project.file, "--json", env=as_text(srun(1) | torchrun(0, 1, 1)), status=2)
    assert "each would train alone" in job.result["error"]
    assert not project.output.exists()


@pytest.mark.parametrize(
    ("title", "variables", "outcome"),
    [
        ("torchrun --nnodes=1:2", srun(1, 2, 2) | torchrun(1, 8, 1), "world_size=8"),
        ("torchrun --nnodes=1", srun(1, 2, 2) | torchrun(1, 8, 1), "each would train alone"),
        ("slurmstepd: [8.batch]", srun(0, 4), "world_size=1"),
    ],
    ids=["an elastic job may be down to one node", "a fixed one may not", "sbatch inherits the variables of srun"],
)
def test_the_processes_above_settle_what_the_variables_cannot(title, variables, outcome):
    parent = ["bash", "-c", 'exec -a "$0" sh -c \'"$0" "$@"; exit\' "$@"', title]
    with Job([*parent, *PRINT_TOPOLOGY], as_text(variables)) as job:
        assert outcome in job.finish(status=None).log


@pytest.mark.parametrize(
    ("pod", "nodes", "outcome"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, 1, "Kubernetes started 2 tasks, but the launcher in each takes itself for the"),
        ({"RANK": 0, "WORLD_SIZE": 2}, 2, "world_size=8"),
        ({"RANK": 0, "WORLD_SIZE": 1}, 1, "world_size=8"),
        ({"RANK": 16, "WORLD_SIZE": 8}, 1, "world_size=8"),
    ],
    ids=["one of two pods", "joined to the other", "the only pod", "a LoRA's rank"],
)
def test_a_launcher_may_not_hide_that_its_pod_is_one_of_several(pod, nodes, outcome):
    launcher = ["sh", "-c", 'env "$@"; exit', "sh", *(f"{name}={n}" for name, n in torchrun(1, 8, nodes).items())]
    with Job([*launcher, *PRINT_TOPOLOGY], as_text(pod | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"})) as job:
        assert outcome in job.finish(status=None).log


@pytest.mark.parametrize("task", [srun(3, 4), open_mpi(3, 4)], ids=["srun", "mpirun"])
@pytest.mark.parametrize(("gpus", "index"), [(4, 3), (1, 0)], ids=["--gpus-per-node", "--gpus-per-task"])
def test_a_task_gets_its_gpu_and_the_libraries_are_told_the_same(monkeypatch, task, gpus, index):
    for name, value in as_text(task).items():
        monkeypatch.setenv(name, value)
    before, found = dict(os.environ), Topology.from_environment()
    assert found.gpu_index(gpus) == index
    with found.exported(gpus):
        assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["3", "4", str(index)]
        assert "OMPI_COMM_WORLD_LOCAL_RANK" not in os.environ  # DeepSpeed asserts that it equals LOCAL_RANK
    assert dict(os.environ) == before


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("scheduler", "strategy"),
    [
        (srun, "ddp"),
        (open_mpi, "zero2"),
        (pytorch_job_pod, "ddp"),
        rarely(mpich, "ddp"),
        rarely(train_job_pod, "zero3"),
        rarely(srun, "fsdp2"),
    ],
)
def test_two_tasks_train_as_one_job(like_alone, alone, scheduler, strategy):
    port = free_port()

    def variables_of(rank):
        if scheduler in (pytorch_job_pod, train_job_pod):
            return scheduler(rank, port, "127.0.0.1")
        return scheduler(rank) | ({"MASTER_PORT": port} if scheduler is mpich else {})

    command = ["run", "--config", like_alone.file, "--json", *sets(f"distributed.strategy={strategy}")]
    first, second = finish_tasks(lambda _: command, variables_of)
    assert "2 ranks on" in first.log
    assert first.result["step"] == 4
    assert "step" not in second.log
    assert_same_training(like_alone.output, alone.output, 4)


def test_a_task_that_is_meant_to_be_separate_does_not_wait_for_the_others(like_alone):
    """Accelerate would, since it reads MPI's variables."""
    variables = open_mpi(1) | LOCAL | {"STEADYTUNE_SEPARATE_TASKS": 1}
    with ForkedJob(["run", "--config", like_alone.file, *sets("train.steps=1")], as_text(variables)) as job:
        assert "1 rank on 1 host" in job.finish(deadline=120).log


def test_shards_and_commands_of_one_process_stay_separate_under_srun(project):
    def shard(rank):
        return ["run", "--config", project.file, "--phase", "preprocess", "--shard", f"{rank}/2", "--json"]

    assert all(job.result["images_encoded"] for job in finish_tasks(shard, srun))
    project.train("train.steps=1", preprocess=False)
    for variables in (srun(1), pytorch_job_pod(1)):
        assert steadytune("export", "--config", project.file, "--json", env=as_text(variables)).result["exports"]


@pytest.mark.programs
@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI (Debian's openmpi-bin)")
@pytest.mark.parametrize("launcher", [(), rarely((BIN / "accelerate", "launch"))], ids=["python", "accelerate"])
def test_the_real_mpirun_starts_one_job(like_alone, alone, launcher):
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]  # by default it listens on every interface but this one
    with Job([*mpirun, *(launcher or [sys.executable]), ROOT / "train.py", "--config", like_alone.file]) as job:
        assert job.finish().log.count("2 ranks on 1 host") == 1
    assert_same_training(like_alone.output, alone.output, 4)


@pytest.mark.exhaustive
def test_the_command_of_the_kubernetes_job_forms_one_job(like_alone, alone):
    """Two processes on this host stand in for the pods."""
    *_, manifest = yaml.safe_load_all((ROOT / "configs/kubernetes/job.yaml").read_bytes())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    local = {"NODES": "2:2", "RANKS_PER_NODE": 1, "RENDEZVOUS": f"127.0.0.1:{free_port()}", "POD_IP": "127.0.0.1"}
    assert set(local) <= {variable["name"] for variable in container["env"]}
    local = {variable["name"]: variable.get("value") for variable in container["env"]} | local
    with ExitStack() as stack:
        pods = []
        for index in range(2):
            variables = as_text(local | {"JOB_COMPLETION_INDEX": index, "PATH": f"{BIN}:{os.environ['PATH']}"})
            pods.append(
                stack.enter_context(Job(container["command"] + container["args"], variables, like_alone.folder))
            )
        log = "".join(pod.finish().log for pod in pods)
    assert log.count("2 ranks on") == 1 and "cannot take in a node" not in log
    assert_same_training(like_alone.output, alone.output, 4)
