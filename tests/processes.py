"""Real processes, each with a deadline, and none left behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
DEADLINE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """Use as a context manager: leaving it kills the process and whatever it started."""

    def __init__(self, command, env=None, cwd=None):
        self._files = tempfile.TemporaryDirectory()
        self._stdout, self._stderr = (Path(self._files.name, name) for name in ("stdout", "stderr"))
        self._family = set()
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | (env or {}),
                cwd=cwd or self._files.name,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def status(self):
        return self.process.poll()

    @property
    def log(self):
        return self._stderr.read_text() + self._stdout.read_text()

    @property
    def result(self):
        return json.loads(self._stdout.read_text().splitlines()[-1])

    def wait_until(self, condition, deadline=DEADLINE):
        end = time.monotonic() + deadline
        while not condition():
            assert self.status is None or condition(), f"the job ended first:\n{self.log}"
            assert time.monotonic() < end, f"still waiting after {deadline} s:\n{self.log}"
            self._notice_children()
            time.sleep(0.05)

    def finish(self, status=0, deadline=DEADLINE):
        self.wait_until(lambda: self.status is not None, deadline)
        assert status is None or self.status == status, f"exit status {self.status}:\n{self.log}"
        return self

    def kill(self):
        self._notice_children()
        self.process.kill()
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def _notice_children(self):
        if self.status is None:
            with suppress(psutil.Error):
                self._family |= set(psutil.Process(self.process.pid).children(recursive=True))


def launcher_command(launcher, ranks):
    if launcher == "python":
        return [sys.executable]
    if launcher == "torchrun":
        return [BIN / "torchrun", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    several = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()] if ranks > 1 else []
    return [BIN / "accelerate", "launch", "--num_processes", ranks, *several]


def start(config, *arguments, ranks=1, launcher=None, fault=None, env=None):
    """`train.py`, or with a `fault` the same program with that fault of tests/faults.py built in."""
    script = ROOT / ("tests/faults.py" if fault else "train.py")
    command = launcher_command(launcher or ("torchrun" if ranks > 1 else "python"), ranks)
    return Job([*command, script, "--config", config, *arguments], {"FAULT": fault or ""} | (env or {}))


def launch(config, *arguments, status=0, **options):
    with start(config, *arguments, **options) as job:
        return job.finish(status)


def start_bare_ranks(stack, config, *arguments, ranks, fault=None):
    """Ranks with no launcher above them, so that nothing but SteadyTune itself can end one."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environments = (shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
    return [stack.enter_context(start(config, *arguments, fault=fault, env=env)) for env in environments]


def steadytune(*arguments, status=0, cwd=None, env=None):
    with Job([BIN / "steadytune", *arguments], env, cwd) as job:
        return job.finish(status)
