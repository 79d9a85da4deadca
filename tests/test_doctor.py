"""`steadytune doctor`. The logs here are written after the lines that users' reports quote."""

import gzip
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


@pytest.mark.parametrize(
    ("row", "affected", "spared"),
    [
        (0, {"nccl": "2.9.9"}, {"nccl": "2.10.3"}),
        (1, {"nccl": "2.18.5"}, {"nccl": "2.20.3"}),
        (2, {"nccl": "2.26.2"}, {"variables": {"NCCL_CUMEM_HOST_ENABLE": "0"}}),
        (3, {"gpus": ["NVIDIA GeForce RTX 4090"] * 2, "driver": "535.183.01"}, {"driver": "550.127.05"}),
        (4, {"nccl": "2.27.5", "variables": {"NCCL_IB_GID_INDEX": "3"}}, {"nccl": "2.20.5"}),
        (6, {"gpus": ["L20"] * 2, "shared_memory_bytes": 64 << 20}, {"gpus": ["L20"]}),
        (7, {"gpus": ["H100"], "has_rdma": True, "lockable_bytes": 65536}, {"lockable_bytes": None}),
    ],
)
def test_hazards(row, affected, spared):
    def machine(nccl=None, **facts):
        return Machine(versions={"nccl": nccl} if nccl else {}, **facts)

    assert hazards_of(machine(**affected)) == [all_hazards()[row]]
    assert hazards_of(machine(**affected | spared)) == []


def test_the_troubleshooting_page_is_current():
    assert troubleshooting_page.PAGE.read_text() == troubleshooting_page.render(), (
        "run python -m tools.troubleshooting_page"
    )
