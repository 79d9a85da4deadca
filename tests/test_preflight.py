"""What is found out before the model loads."""

import json
import os
import shutil
from collections import namedtuple

import pytest

from tests.processes import run_ranks, started_ranks
from tests.projects import saved, sets
from trainer import UsageError
from trainer.cluster.preflight import RankFacts, check_facts
from trainer.cluster.rendezvous import Member
from trainer.diagnosis.machine import Machine

PROBE = sets("distributed.probe=true")

# Stands in for a transport that is broken on rank 1's host. Python runs it at the start of each probe.
SABOTAGE = """
import os, sys, time
if sys.orig_argv[2].endswith("probe_child.py"):
    import torch.distributed as dist
    with open(os.environ["TRIALS"], "a") as trials:
        print(sys.orig_argv[4], file=trials)
    if sys.orig_argv[4] == "1" and os.environ.get("NCCL_SHM_DISABLE") != "1":
        gather = dist.all_gather
        if os.environ["SABOTAGE"] == "hang":
            dist.batch_isend_irecv = lambda *_: time.sleep(1000)
        else:
            dist.all_gather = lambda pieces, own: gather(pieces, own) or pieces[0].add_(1)
"""


def sabotaged(project, how):
    (project.folder / "sitecustomize.py").write_text(SABOTAGE)
    path = os.pathsep.join([str(project.folder), os.environ.get("PYTHONPATH", "")])
    return {"PYTHONPATH": path, "SABOTAGE": how, "TRIALS": str(project.folder / "trials")}


def test_the_check_phase_probes_the_links_and_lists_the_ranks(project):
    job = run_ranks(project.file, "--phase", "check", "--json", "--local_rank=0", *PROBE, ranks=3)
    assert [rank["rank"] for rank in job.result["ranks"]] == [0, 1, 2]
    assert job.result["links"]["gigabytes_per_second"] > 0
    assert job.result["links"]["turned_off"] == []
    assert not project.cache.exists()


@pytest.mark.exhaustive
def test_a_probe_that_hangs_until_one_variable_is_set_makes_all_ranks_set_just_that(project):
    users = {"NCCL_NET": "IB", "NCCL_IB_DISABLE": "0", "NCCL_NVLS_ENABLE": "1", "NCCL_CUMEM_HOST_ENABLE": "1"}
    settings = sets("distributed.probe_timeout=15", "train.steps=1", "train.global_batch_size=4")
    options = {
        "ranks": 2,
        "fault": "report_variables:0:1 report_variables:1:1",
        "env": sabotaged(project, "hang") | users,
    }
    with started_ranks(project.file, *PROBE, *settings, **options) as ranks:
        for job in ranks:
            in_training = json.loads(job.finish().log.partition("variables ")[2].splitlines()[0])
            assert in_training == users | {"NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "=lo"}
            job.assert_nothing_is_left()
    assert "The probe hung in send and receive" in ranks[0].log
    assert "All ranks use NCCL_SHM_DISABLE=1, so GPUs without a direct link talk over" in ranks[0].log
    assert len((project.folder / "trials").read_text().splitlines()) == 2 * 3


@pytest.mark.parametrize(
    ("override", "variables"),
    [
        ("distributed.fallback=false", {}),
        pytest.param("seed=0", {"NCCL_SHM_DISABLE": "0"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_wrong_result_that_may_not_be_worked_around_names_the_rank(project, override, variables):
    job = run_ranks(
        project.file, *PROBE, *sets(override), ranks=2, env=sabotaged(project, "corrupt") | variables, status=2
    )
    assert "The probe failed in all-gather on rank 1 on " in job.log
    assert "the result is wrong" in job.log
    assert ("It did not work with NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_NVLS" in job.log) == bool(
        variables
    )
    assert [c["rank"] for c in json.loads((project.output / "incident.json").read_text())["culprits"]] == [1]
    assert not project.cache.exists()


def test_a_missing_node_is_named_while_waiting_and_at_the_deadline(project):
    job = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    with started_ranks(project.file, *sets("distributed.timeout=1"), ranks=2, env=job, fault="hurry:0:2") as ranks:
        for rank in ranks:
            assert "Error: Gave up waiting for ranks 2, 3 of 4, on node 1." in rank.finish(status=1).log
    assert "Waiting for ranks 2, 3 of 4, on node 1" in ranks[0].log
    assert [c["rank"] for c in json.loads((project.output / "incident.json").read_text())["culprits"]] == [2, 3]


def test_a_host_with_a_gpu_too_few_is_named_on_every_rank(project):
    with started_ranks(project.file, ranks=2, fault="show_gpus:1:1") as ranks:
        for rank in ranks:
            assert "Rank 1 needs GPU 1 of " in rank.finish(status=2).log


def test_ranks_with_another_config_or_library_are_named(project):
    for fault, words in {
        "other_seed:1:7": ["The values of seed differ: 0 for ranks 0, 2 on ", " but 7 for rank 1 on "],
        "other_output:2:1": ["The values of output_dir as a URL differ", "memory://run-1 for rank 2 on "],
        "other_peft:0:9": ["The versions of peft differ: 9 for rank 0 on ", "for ranks 1, 2 on "],
    }.items():
        with started_ranks(project.file, ranks=3, fault=fault) as ranks:
            for rank in ranks:
                assert all(part in rank.finish(status=2).log for part in words), rank.log
        culprits = json.loads((project.output / "incident.json").read_text())["culprits"]
        assert [culprit["rank"] for culprit in culprits] == [int(fault.split(":")[1])]


def examine_gpus(project, uuids, *settings, **machine):
    members = [
        Member(rank=r, local_rank=r % 2, host="ab"[r // 2], address=None, device=f"model {r // 3}", pid=0, started=0)
        for r in range(4)
    ]
    check_facts(
        members,
        [RankFacts(machine=Machine(**machine), gpu=gpu, config={}) for gpu in uuids],
        project.config(*settings),
        trains=True,
    )


def test_shared_and_missing_gpus_and_hazards(project, caplog):
    with pytest.raises(UsageError, match="The GPU y is taken by ranks 2, 3 on b"):
        examine_gpus(project, "wxyy")
    with pytest.raises(UsageError, match="a GPU for ranks 0, 1 on a but no GPU for ranks 2, 3 on b"):
        examine_gpus(project, ["w", "x", None, None])
    with pytest.raises(UsageError, match=r"model 1 for rank 3 on b.*stochastic_rounding needs GPUs of one model"):
        examine_gpus(project, "wxyz", "method=full", "train.stochastic_rounding=true")
    examine_gpus(project, "wxyz", gpus=["H100"] * 2, shared_memory_bytes=64 << 20)
    assert caplog.messages == [
        "For ranks 0, 1 on a; 2, 3 on b: /dev/shm has less than 1 GB free, and NCCL keeps buffers there. "
        "Start the container with `--shm-size=1g --ulimit memlock=-1`."
    ]


def test_lack_of_disk_space_is_found_before_the_work(project, monkeypatch, caplog):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(10**9, free))

    leave(100_000)
    with pytest.raises(UsageError, match=r"out has 100 kB free, and a checkpoint takes 111 kB"):
        project.train()
    with pytest.raises(UsageError, match=r"cache has 100 kB free, and the captions still to be encoded take 119 kB"):
        project.preprocess()
    leave(500_000)
    project.train("train.steps=1")
    assert "and the run may need 1.4 MB" in caplog.text
    written = [tensor for group in ("weights", "optimizer") for tensor in saved(project.output, 1, group).values()]
    assert sum(tensor.nbytes for tensor in written) == pytest.approx(111_000, rel=0.02)


def test_an_output_that_cannot_be_written_fails_the_check(project):
    job = run_ranks(project.file, "--phase", "check", *sets(f"output_dir={project.file}/out"), status=2)
    assert f"output_dir: Cannot write {project.file}/out" in job.log
