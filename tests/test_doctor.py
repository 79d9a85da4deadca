"""`steadytune doctor`. The logs here and in failure_logs.yaml are written from the libraries' message formats."""

import gzip
import itertools
import json
import re
import textwrap
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.processes import steadytune
from tools import troubleshooting_page
from trainer.diagnosis.machine import Machine, all_hazards, hazards_of
from trainer.diagnosis.symptoms import LEVELS, LogText, all_symptoms, recognise

LOGS = yaml.safe_load(Path(__file__).with_name("failure_logs.yaml").read_bytes())
NCCL_BUG = "A known bug of this NCCL may be the cause"
AFTERMATH = "Connection closed by peer [10.0.0.2]:4411\nfailed (exitcode: -9) local_rank: 0\n"
TRAINING = "steps:  50%|█ | 5/10 [00:05<00:05, 1.0it/s, loss=0.1]\n"
# What runs that end well print as they start.
HARMLESS = """\
dso_loader.cc:64] Could not load dynamic library 'libcuda.so.1'; dlerror: libcuda.so.1: cannot open shared object file
cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected
UserWarning: Failed to load image Python extension: 'image.so: undefined symbol: _ZN3c104impl3cowEv'If you don't plan on
WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions. xFormers was built for: PyTorch 2.1.0+cu121 with CUDA 1201
 [WARNING]  async_io requires the dev libaio .so object and headers but these were not found.
/usr/bin/ld: cannot find -lcufile: No such file or directory
Installed CUDA version 11.8 does not match the version torch was compiled with 11.7 but since the APIs are compatible
Installed CUDA version 12.4 does not match the version torch was compiled with 13.0.Detected `DS_SKIP_CUDA_CHECK=1`
[W socket.cpp:697] [c10d] The client socket has failed to connect to [a]:29500 (errno: 97 - Address family not supported
[W reducer.cpp:1400] Warning: find_unused_parameters=True was specified in DDP constructor, but did not find any unused
Warning: An unbatched P2P op (send/recv) was called on this ProcessGroup; see batch_isend_irecv. timeout=0:10:00
UserWarning: Plan failed with a cudnnException: CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: CUDNN_STATUS_NOT_SUPPORTED
Skipping an optional import: No module named 'torchao'
Retrying after ConnectionResetError(104, 'Connection reset by peer')
failed to create fsnotify watcher: too many open files
Warning: NCCL 2.8.3 to 2.9.9 can hang at start, with no error
a:7:7 [0] NCCL INFO NET/Plugin : Plugin load returned 2 : libnccl-net.so: cannot open shared object file
a:7:7 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]
a:7:9 [0] NCCL INFO socketPollConnect: connect to 10.0.0.2<40001> returned Connection refused, retrying (1/34)
a:7:9 [0] NCCL INFO Failed to bind NVLink SHARP (NVLS) Multicast memory of size 8 : CUDA error. Proceeding without NVLS
a:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct
a:7:9 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 busId 1000 - Init COMPLETE
a:7:9 [0] NCCL INFO [Service thread] Connection closed by localRank 0
"""


def titles(log):
    return [finding.title for finding in recognise(log)]


def as_people_save_it(log):
    rows = [line[start : start + 23] for line in log.splitlines() for start in range(0, len(line), 23)]
    coloured = re.sub(r"\w+", "\x1b[1;31m\\g<0>\x1b[0m", log)
    yield from (log, log.replace("\n", "\r\n"), log.replace("\n", ""), textwrap.fill(log, 40), repr(log))
    yield from (coloured, coloured.replace("\x1b", ""), json.dumps({"log": coloured}, ensure_ascii=False))
    yield log.replace(" ", "\xa0").replace("'", "\u2019")
    yield log.encode("ascii", "ignore").decode().encode("utf-16-le").decode()  # appended to UTF-8 by PowerShell
    for row in (
        "{}",
        "[rank1]: {}",
        "[default0]:{}",
        "[1,2]<stderr>:{}",
        " 3: {}",
        "2026-01-02T03:04:05.6Z {}",
        "[2026-01-02 03:04:05] [INFO] {}",
        "│ {} │",
    ):
        yield "\n".join(map(row.format, rows))


@pytest.mark.parametrize("title", LOGS)
def test_each_failure_is_explained_however_its_log_was_saved(title):
    for log in LOGS[title]:
        assert titles(HARMLESS + log) == [title], log
        for saved in as_people_save_it(log):
            assert titles(saved) == [title], saved


def test_every_wording_has_a_log():
    for symptom in all_symptoms():
        for wording in symptom.wordings:
            assert any(LogText(log).search(wording) for log in LOGS[symptom.title]), wording


def test_no_general_message_is_preferred_to_a_specific_one_in_either_order():
    for one, other in itertools.permutations(all_symptoms(), 2):
        best = min(one.level, other.level, key=LEVELS.index)
        expected = [symptom.title for symptom in (one, other) if symptom.level == best]
        assert titles(LOGS[one.title][0] + "\n" + TRAINING + LOGS[other.title][0]) == expected


@pytest.mark.parametrize(
    "chain",
    [
        ("Shared memory is too small", "The disk is full", "An extension failed to build", "Another rank exited"),
        ("The NVIDIA driver is too old for this torch", "Torch can use no GPU", "NCCL failed without saying why"),
        ("The host ran out of memory", "A process was killed", "A collective timed out"),
        ("A GPU ran out of memory", "SteadyTune named the rank that stopped", "Another rank exited"),
        ("A CUDA library is missing", "Torch's installation is damaged"),
        ("Shared memory is too small", "A process was killed", "A data loader's worker died"),
        ("The port is taken", "A node never arrived"),
        ("A GPU has failed", "A GPU kernel failed", "NCCL failed without saying why"),
        ("The ranks timed out while one of them was preprocessing", "DDP's first collective failed"),
    ],
    ids=lambda chain: chain[0],
)
def test_a_failure_hides_the_messages_that_it_sets_off(chain):
    for start in range(len(chain)):
        assert titles("\n".join(LOGS[title][0] for title in reversed(chain[start:]))) == [chain[start]]


@pytest.mark.parametrize("version", ["2.9.9", "2.18.5", "2.26.2", "2.27.5"])
def test_a_healthy_log_has_no_finding(version):
    for saved in as_people_save_it(f"NCCL version {version}+cuda12.2\n{HARMLESS}Map: 12%\n{TRAINING}"):
        assert titles(saved) == [], saved
    assert titles(HARMLESS) == []


@pytest.mark.parametrize(
    ("warning", "title"),
    [
        ("[W socket.cpp] Failed to bind (errno: 98 - Address already in use).", "The port is taken"),
        ("[E socket.cpp] [c10d] The client socket has timed out after 60000ms", "A node never arrived"),
        ("UserWarning: Can't initialize NVML", "Torch can use no GPU"),
        ("ImportError: DLL load failed while importing _C", "Windows cannot load one of a package's libraries"),
    ],
)
def test_a_warning_counts_only_if_the_run_got_no_further(warning, title):
    assert titles(warning) == titles(warning + TRAINING + warning) == [title]
    assert titles(warning + TRAINING) == []
    assert titles(warning + AFTERMATH) == ["A process was killed"]


@pytest.mark.parametrize(
    "version",
    [
        "NCCL version 2.9.9+cuda11.3",
        "nccl2.9.9",
        "NCCL 2.9.9",
        "nccl-2.9.9-1",
        "nccl: v2.9.9",
        "libnccl.so.2.9.9",
        "libnccl2=2.9.9-1+cuda11.3",
        "nvidia-nccl-cu11==2.9.9",
        "nvidia-nccl-cu11   2.27.5\nNCCL version 2.9.9",
    ],
)
def test_a_silent_hang_is_put_down_to_its_nccl_however_the_version_is_written(version):
    assert "2.10.3" in recognise(f"{version}\ndgx:41:41 [0] NCCL INFO Connected all rings\n{AFTERMATH}")[0].remedy


def test_an_nccl_bug_is_named_only_for_the_failure_that_it_causes():
    error = "\nncclUnhandledCudaError: Call to CUDA function failed."
    assert "NCCL_CUMEM_HOST_ENABLE=0" in recognise("NCCL version 2.26.2" + error)[0].remedy
    assert titles("NCCL version 2.19.3\nncclInternalError: Internal check failed.") == [NCCL_BUG]
    for start in ("NCCL version 2.19.3", "NCCL version 2.26.5", "NCCL version 2.26.2\n" + TRAINING):
        assert titles(start + error) == ["NCCL failed without saying why"]
    assert titles("NCCL version 2.26.2") == titles("NCCL version 2.9.9\nValueError: no images") == []


def test_the_source_lines_in_a_traceback_are_not_taken_for_errors():
    source = '│ 501 │ raise AssertionError("Torch not compiled with CUDA enabled") │\n'
    assert titles(source + "RuntimeError: No CUDA GPUs are available") == ["Torch can use no GPU"]
    assert titles(source + "AssertionError: Torch not compiled with CUDA enabled") == [
        "This torch was built without CUDA"
    ]


def test_the_evidence_is_the_logs_own_text():
    (finding,) = recognise(
        "█ İ a  b\n" * 99 + "[rank0]: The \x1b[1mNVIDIA  driver\x1b[0m on your\r\nsystem is too old."
    )
    assert finding.evidence == "NVIDIA driver on your system is too old"


def test_no_pattern_can_run_on_through_a_long_log():
    for symptom in all_symptoms():
        for pattern in (*symptom.wordings, *symptom.warnings, symptom.during or ""):
            assert not re.search(r"(?<!\\)[.\])][*+]|\\w[*+]|,}", pattern), f"{pattern} has an unbounded repeat"
            assert not re.search(r"\\[A-Z]", pattern), f"{pattern} changes its meaning in lower case"


@given(st.text(max_size=40), st.text(max_size=40))
def test_what_surrounds_a_symptom_does_not_hide_it(before, after):
    assert "Two ranks share a GPU" in [
        finding.title for finding in recognise(f"{before} Duplicate GPU detected {after}")
    ]


def test_the_command_reads_logs_as_they_come(tmp_path):
    (log,) = LOGS["NCCL cannot read the host's network adapters"]
    (tmp_path / "windows.log").write_text(log, "utf-16")
    (tmp_path / "huge.log.gz").write_bytes(gzip.compress(b"\xff\x00step\n" * 3_000_000 + log.encode(), 1))
    for name in ("windows.log", "huge.log.gz"):
        job = steadytune("doctor", "--log", tmp_path / name, "--json")
        assert [finding["evidence"] for finding in job.result["findings"]] == ["Attribute busid of node nic not found"]
    assert (
        "Nothing in this log is recognised" in steadytune("doctor", "--log", __file__.replace("test_doctor", "s3")).log
    )
    assert "Cannot read absent.log" in steadytune("doctor", "--log", "absent.log", status=2).log
    (tmp_path / "empty.log").touch()
    assert "This log is empty" in steadytune("doctor", "--log", tmp_path / "empty.log").log
    (tmp_path / "damaged.gz").write_bytes(gzip.compress(b"step")[:10] + b"\xff" * 20)
    assert "Cannot read" in steadytune("doctor", "--log", tmp_path / "damaged.gz", status=2).log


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
