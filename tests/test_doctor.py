"""`steadytune doctor`. The logs here are written after the lines that users' reports quote."""

import gzip
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.processes import steadytune
from tools import troubleshooting_page
from trainer.diagnosis.hazards import all_hazards, hazards_of
from trainer.diagnosis.machine import Machine
from trainer.diagnosis.symptoms import recognise

TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:563] [Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={}, "
    "OpType={}, NumelIn={}, NumelOut=1, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
)
AFTERMATH = "Connection closed by peer [10.0.0.2]:4411\nfailed (exitcode: -9) local_rank: 0\n"
REPORTS = {
    "Preprocess before the process group": "Map:  12%|█▏   | 29000/236574 [09:51<1:10:36, 49.0 examples/s]\r"
    + TIMEOUT.format(2, "ALLREDUCE", 1),
    "from the local rank": "[rank9]: props = get_device_properties(rank)\n[rank9]: AssertionError: Invalid device id\n",
    "NCCL_SHM_DISABLE=1": "NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct\n"
    + TIMEOUT.format(7, "SEND", 4096),
    "2.20.3": "NCCL version 2.18.5\nncclInternalError: Internal check failed.\nAttribute busid of node nic not found\n",
    "2.10.3": "NCCL version 2.9.9+cuda11.3\ndgx:41:41 [0] NCCL INFO Connected all rings\n",
}


@pytest.mark.parametrize(("remedy", "log"), REPORTS.items(), ids=range(5))
def test_each_report_gets_its_remedy_however_it_is_pasted(remedy, log):
    log += AFTERMATH
    coloured = log.replace("timeout", "\x1b[31mtimeout\x1b[0m")
    for pasted in (log, " ".join(log.split()), log.replace("\n", ""), textwrap.fill(log, 40), coloured, repr(log)):
        assert remedy in recognise(pasted)[0].remedy, pasted


def test_a_consequence_is_named_only_for_want_of_a_cause():
    finished = "Map:  50%|█ | 450/900\rMap: 100%|██| 900/900\n" + TIMEOUT.format(900, "ALLREDUCE", 1)
    assert [finding.title for finding in recognise(finished)] == ["The ranks timed out at a barrier"]
    assert [finding.title for finding in recognise(AFTERMATH)] == ["A process was killed"]
    assert [finding.title for finding in recognise("CUDA out of memory\n" + AFTERMATH)] == ["A GPU ran out of memory"]
    assert (
        recognise("NCCL version 2.27.5\nChannel 00 : 0 -> 1 via SHM/direct/direct\nMap: 12%\nStep 9/9 loss 0.1") == []
    )


@given(st.text(max_size=40), st.text(max_size=40))
def test_what_surrounds_a_symptom_does_not_hide_it(before, after):
    assert "Two ranks share a GPU" in [
        finding.title for finding in recognise(f"{before} Duplicate GPU detected {after}")
    ]


def test_the_command_reads_logs_as_they_come(tmp_path):
    log = REPORTS["2.20.3"]
    (tmp_path / "windows.log").write_text(log, "utf-16")
    (tmp_path / "huge.log.gz").write_bytes(gzip.compress(b"\xff\x00step\n" * 3_000_000 + log.encode(), 1))
    for name in ("windows.log", "huge.log.gz"):
        job = steadytune("doctor", "--log", tmp_path / name, "--json")
        assert [finding["evidence"] for finding in job.result["findings"]] == ["Attribute busid of node nic not found"]
    assert (
        "Nothing in this log is recognised" in steadytune("doctor", "--log", __file__.replace("test_doctor", "s3")).log
    )
    assert "Cannot read absent.log" in steadytune("doctor", "--log", "absent.log", status=2).log


def test_the_command_reports_on_this_machine():
    job = steadytune("doctor", "--json", env={"NCCL_SOCKET_NTIMEO": "1"})
    assert job.result["machine"]["versions"]["torch"] in job.log.splitlines()[0]
    assert "NCCL has no such variable" in job.result["hazards"][0]["problem"]


HEALTHY = {
    "nccl": "2.27.5",
    "gpus": ["H100"] * 8,
    "driver": "570.86.10",
    "shared_memory_bytes": 1 << 36,
    "has_rdma": True,
}


def follow(remedy, host):
    """The host after each thing that the remedy's own words tell a user to do."""
    if version := re.search(r"Upgrade to NCCL ([\d.]*\d)", remedy):
        yield host | {"nccl": version[1]}
    elif variables := re.findall(r"(NCCL_\w+)=(\d)", remedy):
        yield host | {"variables": dict(variables)}
    if "Upgrade the driver" in remedy:
        yield host | {"driver": HEALTHY["driver"]}
    if "Unset it" in remedy:
        yield host | {"variables": {}}
    if gigabytes := re.search(r"--shm-size=(\d+)g", remedy):
        yield host | {"shared_memory_bytes": int(gigabytes[1]) << 30}
    if "ulimit -l unlimited" in remedy:
        yield host | {"lockable_bytes": None}


def test_each_hazard_is_found_on_a_real_set_up_and_its_own_remedy_clears_it():
    def hazards(host):
        return hazards_of(Machine(versions={"nccl": host["nccl"]}, **{k: v for k, v in host.items() if k != "nccl"}))

    found = []
    for change in (
        {"nccl": "2.9.6"},
        {"nccl": "2.19.3"},
        {"nccl": "2.26.2"},
        {"gpus": ["NVIDIA GeForce RTX 4090"] * 2, "driver": "535.183.01"},
        {"variables": {"NCCL_IB_GID_INDEX": "3"}},
        {"variables": {"NCCL_SOCKET_NTIMEO": "1"}},
        {"shared_memory_bytes": 64 << 20},  # Docker's default
        {"lockable_bytes": 64 << 10},
    ):
        (hazard,) = hazards(HEALTHY | change)
        mended = list(follow(hazard.remedy, HEALTHY | change))
        assert mended and not any(map(hazards, mended)), hazard
        found.append(hazard)
    assert sorted(map(str, found)) == sorted(map(str, all_hazards()))
    assert not hazards(HEALTHY)
    assert not hazards(
        HEALTHY | {"gpus": ["NVIDIA GeForce RTX 4090"], "driver": "535.183.01", "shared_memory_bytes": 1}
    )
    assert not hazards(HEALTHY | {"nccl": "2.20.5", "variables": {"NCCL_IB_GID_INDEX": "3"}})


def test_the_troubleshooting_page_is_current():
    assert troubleshooting_page.PAGE.read_text() == troubleshooting_page.render(), (
        "run python -m tools.troubleshooting_page"
    )
