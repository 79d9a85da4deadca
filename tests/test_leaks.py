"""What a job shows to others: its ports, its requests to the hub, its trackers and its log."""

import io
import json
import logging
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from PIL import Image

from tests.nodes import ADDRESSES, Nodes
from tests.processes import BIN, ROOT, Job, started_ranks, steadytune
from tests.projects import photo, sets
from trainer.cluster.network import address_of_master, store_address
from trainer.data.videos import pictures
from trainer.report.console import reporting_to_console
from trainer.report.trackers import tracked_settings
from trainer.storage import LocalLocation
from trainer.storage.json_files import JsonLinesLog

ENDLESS = sets("train.steps=100000", "train.compile=false", "distributed.probe=true")
IN_A_FILE = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
UNSHARED = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@pytest.fixture
def project(project):
    return project.set("train.global_batch_size=2")


def watch_listeners(*jobs):
    """Every address on which the jobs or their children listen at some time, up to the first checkpoint."""
    seen = set()

    def has_saved():
        for job in jobs:
            for process in (psutil.Process(job.process.pid), *job.descendants()):
                seen.update(listening_addresses(process))
        return any("Saved" in job.log for job in jobs)

    jobs[0].wait_until(has_saved)
    return seen


def listening_addresses(process):
    """Read from the tables of the process itself, since psutil sees only our own network namespace."""
    try:
        sockets = {link.readlink().name for link in Path(f"/proc/{process.pid}/fd").iterdir()}
        tables = [Path(f"/proc/{process.pid}/net/{name}").read_text() for name in ("tcp", "tcp6")]
    except OSError:  # the process or one of its files has gone
        return set()
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return set(map(decode_address, listening))


def decode_address(digits):
    """The kernel prints an address as 32-bit words in the host's byte order."""
    words = [int(digits[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(digits), 8)]
    return socket.inet_ntop(socket.AF_INET if len(words) == 1 else socket.AF_INET6, b"".join(words))


def test_ranks_that_meet_on_loopback_listen_only_there(project):
    with started_ranks(project.file, *ENDLESS, ranks=2, env={"MASTER_ADDR": "localhost"}) as jobs:
        assert watch_listeners(*jobs) == {"127.0.0.1"}


@pytest.mark.programs
def test_torchrun_with_a_shared_file_listens_only_on_the_addresses_that_two_nodes_use(project):
    def command(node):
        file = project.folder / "start-1.rendezvous"
        rendezvous = [*IN_A_FILE, f"--rdzv-endpoint={file}", f"--local-addr={ADDRESSES[node]}"]
        return [BIN / "torchrun", "--nnodes=2", *rendezvous, ROOT / "train.py", "--config", project.file, *ENDLESS]

    with Nodes(project.folder) as nodes, nodes.running(command, UNSHARED) as jobs:
        assert watch_listeners(*jobs) == set(ADDRESSES[:2])


@pytest.mark.programs
@pytest.mark.parametrize("launcher", ["launch.sh", "torchrun"])
def test_the_documented_launches_on_one_host_listen_only_on_loopback(project, launcher):
    variables = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    if launcher == "launch.sh":
        file = ROOT / "configs/accelerate/multi-gpu.yaml"
        command = [ROOT / "configs/launch.sh", "--config_file", file, "--num_processes", 2, "--mixed_precision", "no"]
    else:
        variables |= UNSHARED
        command = [BIN / "torchrun", "--nproc-per-node=2", *IN_A_FILE, "--local-addr=127.0.0.1"]
    command += [ROOT / "train.py", "--config", project.file, *ENDLESS]
    with Nodes(project.folder, count=1) as nodes, nodes.started(0, command, variables) as job:
        assert watch_listeners(job) == {"127.0.0.1"}


@pytest.mark.programs
def test_a_name_that_means_loopback_only_on_rank_0s_host_still_joins_two_nodes(project):
    """Debian writes a host's own name into its /etc/hosts as 127.0.1.1."""
    for node, address in enumerate(("127.0.1.1", ADDRESSES[0])):
        (project.folder / f"hosts-{node}").write_text(f"127.0.0.1 localhost\n{address} node-0\n")

    def command(node):
        place = [f"RANK={node}", "WORLD_SIZE=2", "MASTER_ADDR=node-0", "MASTER_PORT=29500"]
        with_hosts = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec env "$@"', project.folder / f"hosts-{node}"]
        return [*with_hosts, *place, sys.executable, ROOT / "train.py", "--config", project.file, *ENDLESS]

    with Nodes(project.folder) as nodes, nodes.running(command) as jobs:
        assert watch_listeners(*jobs) == set(ADDRESSES[:2])


@pytest.mark.programs
def test_the_store_takes_a_hosts_second_address_and_stands_in_for_a_forwarded_one(tmp_path):
    script = """
import json, subprocess
from trainer.cluster.network import store_address

subprocess.run(["ip", "address", "add", "10.77.0.50/24", "dev", "wire"], check=True)
print(json.dumps([store_address(master, is_one_host=False) for master in ("10.77.0.50", "10.77.0.99")]))
"""
    with Nodes(tmp_path, count=1) as nodes, nodes.started(0, [sys.executable, "-c", script]) as job:
        assert job.finish().result == ["10.77.0.50", ADDRESSES[0]]


@pytest.mark.parametrize("master", ["localhost", "127.0.0.1"])
def test_loopback_that_was_asked_for_is_never_widened(master):
    assert store_address(master, is_one_host=False) == address_of_master(master, is_one_host=False) == "127.0.0.1"


def test_only_the_pods_of_the_kubernetes_job_may_reach_it():
    objects = {item["kind"]: item for item in yaml.safe_load_all((ROOT / "configs/kubernetes/job.yaml").read_bytes())}
    own_pods = {"matchLabels": {"job-name": objects["Job"]["metadata"]["name"]}}
    policy = objects["NetworkPolicy"]["spec"]
    assert policy["podSelector"] == own_pods
    assert policy["ingress"] == [{"from": [{"podSelector": own_pods}]}]


@pytest.mark.exhaustive
def test_the_python_api_lets_bitsandbytes_fetch_nothing(project):
    """bitsandbytes asks for its kernel only on a CPU with bf16, which the script makes it see."""
    script = """
import ctypes, json, sys
import kernels
import trainer

asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
ctypes.CDLL.has_avx512bf16_cpu = staticmethod(lambda: True)
trainer.preprocess(trainer.load_config(sys.argv[1]))
import bitsandbytes.functional
print(json.dumps([bitsandbytes.functional.has_avx512bf16(), asked, sys.modules["kernels"] is kernels]))
"""
    with Job([sys.executable, "-c", script, project.file]) as job:
        assert job.finish().result == [True, [], True]


def test_trackers_get_settings_but_no_free_text(project):
    private = [
        "captions.trigger=hunter2",
        "captions.replace={hunter2: b}",
        "sample.pairs=[{prompt: hunter2, references: a}]",
    ]
    private += ["sample.prompts=[hunter2]", "callbacks.hook={hunter2: 1}", "storage_options.key=hunter2"]
    settings = dict(tracked_settings(project.config(*private, "lora.targets=[to_q]", "data.sources.0.repeats=3")))
    assert "hunter2" not in json.dumps(settings)
    assert str(project.folder.parent) not in json.dumps(settings)
    expected = {
        "optimizer.lr": 1e-3,
        "optimizer.schedule": "cosine",
        "lora.targets": ["to_q"],
        "data.sources.0.repeats": 3,
    }
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.exhaustive
def test_no_tracker_receives_a_caption_or_a_path(project):
    from mlflow import MlflowClient

    (second := project.folder / "holiday").mkdir()
    photo(50).save(second / "a.png")
    for caption in (second / "a.txt", *project.photos.rglob("*.txt")):
        caption.write_text("grandmother")
    settings = ["report.trackers=[tensorboard, wandb, mlflow]", f"data.sources.1.path={second}", "train.steps=2"]
    settings += ["sample={from_data: 1, every: 2, steps: 1}"]
    variables = {f"WANDB_{kind}_DIR": str(project.folder / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    variables["MLFLOW_TRACKING_URI"] = (project.folder / "mlruns").as_uri()
    job = steadytune("run", "--config", project.file, *sets(*settings), env=variables)
    assert "cannot be written" not in job.log

    client = MlflowClient(variables["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("steadytune").experiment_id])
    assert "loss_by_source/0" in run.data.metrics
    (artifact,) = project.folder.glob("mlruns/*/*/artifacts/samples/step-2/*")
    assert "prompt" not in Image.open(io.BytesIO(artifact.read_bytes())).info
    (wandb_run,) = project.output.glob("wandb/offline-run-*")
    files = [
        artifact,
        *project.output.glob("tensorboard/*"),
        *wandb_run.glob("*.wandb"),
        *wandb_run.glob("files/**/*.*"),
    ]
    received = {str(file): file.name.encode() + file.read_bytes() for file in files}
    received["MLflow's run"] = str(run.data.to_dictionary()).encode()
    for private in ("grandmother", "holiday", str(project.folder), str(ROOT)):
        assert [name for name, data in received.items() if private.encode() in data] == [], private


@pytest.mark.exhaustive
def test_mlflow_gets_a_clip_without_its_prompt(family_project):
    project = family_project("wan21")
    settings = ("report.trackers=[mlflow]", "train.steps=1", "sample={prompts: [grandmother], every: 1, steps: 1}")
    store = {"MLFLOW_TRACKING_URI": (project.folder / "mlruns").as_uri()}
    steadytune("run", "--config", project.file, *sets(*settings, "sample.height=32", "sample.width=32"), env=store)
    (own,) = project.output.glob("samples/step-1/*.mp4")
    (sent,) = project.folder.glob("mlruns/*/*/artifacts/samples/step-1/0001.mp4")
    assert b"grandmother" in own.read_bytes()
    assert b"grandmother" not in sent.read_bytes()
    assert len(list(pictures(io.BytesIO(sent.read_bytes())))) == 9


@pytest.mark.parametrize("separator", ["\n", "\r", "\x0b", "\x85", "\u2028", "\x1b[1G"])
def test_a_files_name_forges_no_line_of_the_log(capsys, separator):
    name = f"a{separator}Error: forged.png"
    with reporting_to_console(rank=0):
        log = logging.getLogger("trainer.any")
        log.warning("Skipped %s, one of %d.", name, 3)
        log.error("%s", f"Cannot read {name}.\nRemove it.")
    first, second, *others = capsys.readouterr().err.splitlines()
    assert first == f"Warning: Skipped a{ascii(separator)[1:-1]}Error: forged.png, one of 3."
    assert second.startswith("Error: Cannot read a")
    assert all(line.startswith("  ") for line in others)
    assert others[-1] == "  Remove it."


def test_a_log_keeps_the_lines_of_another_program_and_drops_only_its_own_cut_one(tmp_path):
    file = tmp_path / "metrics.jsonl"
    for before, kept in [
        (b'{"epoch": 1}\nmy notes', b'{"epoch": 1}\nmy notes\n'),
        (b'mine\n{"step": 4, "ti', b"mine\n"),
    ]:
        file.write_bytes(before)
        lines = JsonLinesLog(LocalLocation(file), {}, resume_from=0)
        lines.add(step=1)
        lines.store()
        assert file.read_bytes() == kept + json.dumps(lines.lines[0]).encode() + b"\n"
