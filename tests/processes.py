"""Real processes, each with a deadline, and none left behind."""

import itertools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests import faults

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
DEADLINE = 600

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preload"])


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
            self.process = self._start(
                list(map(str, command)), os.environ | (env or {}), cwd or self._files.name, stdout, stderr
            )

    def _start(self, command, env, cwd, stdout, stderr):
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, cwd=cwd)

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
    def errors(self):
        return self._stderr.read_text()

    @property
    def result(self):
        return json.loads(self._stdout.read_text().splitlines()[-1])

    def wait_until(self, condition, deadline=DEADLINE):
        end = time.monotonic() + deadline
        polls = itertools.count()
        while not condition():
            assert self.status is None or condition(), f"the job ended first:\n{self.log}"
            assert time.monotonic() < end, f"still waiting after {deadline} s:\n{self.log}"
            if next(polls) % 4 == 0:  # it reads the whole table of processes
                self._notice_children()
            time.sleep(0.1)

    def finish(self, status=0, deadline=DEADLINE):
        self.wait_until(lambda: self.status is not None, deadline)
        assert status is None or self.status == status, f"exit status {self.status}:\n{self.log}"
        return self

    def descendants(self):
        self._notice_children()
        return self._family

    def assert_nothing_is_left(self):
        def is_alive(process):
            with suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return False

        end = time.monotonic() + 5
        while left := list(filter(is_alive, self._family)):
            assert time.monotonic() < end, f"left behind: {left}"
            time.sleep(0.05)

    def suspend(self):
        self._notice_children()
        if self.status is None:
            for pid in (self.process.pid, *(process.pid for process in self._family if process.is_running())):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)

    def kill(self):
        self._notice_children()
        self.process.kill()
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        self.finish(status=None)

    def _notice_children(self):
        if self.status is None:
            with suppress(psutil.Error):
                self._family |= set(psutil.Process(self.process.pid).children(recursive=True))


class ForkedJob(Job):
    """A `steadytune` command in a process of its own, forked after the imports, which take most of a short run."""

    def __init__(self, command, env=None, cwd=None, prepare=None, console=None):
        """The new process first calls `prepare`. With a `console`, it writes to that file, and has no `log`."""
        self._prepare, self._console = prepare, console
        super().__init__(command, env, cwd)

    def _start(self, command, env, cwd, stdout, stderr):
        arguments = (command, env, str(cwd), self._console or stdout.name, self._console or stderr.name, self._prepare)
        process = _FORKS.Process(target=faults.run_forked, args=arguments)
        process.start()
        return process

    @property
    def status(self):
        return self.process.exitcode


@contextmanager
def pipe(*, full=False):
    """The path of a named pipe, and its reader, which reads nothing."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := Path(folder, "pipe"))
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
            with path.open("wb", buffering=0) as writer:
                os.set_blocking(writer.fileno(), False)
                while full and writer.write(b"." * 512):
                    pass
            yield path, reader


def end_together(stack, jobs):
    """Leaving `stack` stops all jobs before it kills the first. Otherwise a survivor may save the last step."""
    for job in jobs:
        stack.callback(job.suspend)


def assert_struck(planted, *jobs):
    log = "".join(job.log for job in jobs)
    for fault in planted.split():
        assert faults.announcement(fault) in log, f"{fault} never struck:\n{log}"


def launch(config, *arguments, launcher, ranks=1, status=0, fault="", env=None):
    """`train.py` under a real launcher. With a `fault`, the same program with that fault of tests/faults.py in it."""
    port = ["127.0.0.1", free_port()]
    several = ["--multi_gpu", "--main_process_ip", port[0], "--main_process_port", port[1]] if ranks > 1 else []
    command = {
        "python": [sys.executable],
        "torchrun": [BIN / "torchrun", "--nproc_per_node", ranks, "--master_addr", port[0], "--master_port", port[1]],
        "accelerate": [BIN / "accelerate", "launch", "--num_processes", ranks, *several],
    }[launcher]
    script = ROOT / ("tests/faults.py" if fault else "train.py")
    with Job([*command, script, "--config", config, *arguments], {"FAULT": fault} | (env or {})) as job:
        assert_struck(fault, job.finish(status))
        return job


@contextmanager
def started_ranks(config, *arguments, ranks=1, fault="", env=None, verb="run", of_rank=None, per_node=None, **options):
    """Ranks with no launcher above them, so that nothing but SteadyTune itself can end one."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        jobs = []
        for rank in map(str, range(ranks)):
            place = shared | {"RANK": rank, "LOCAL_RANK": str(int(rank) % (per_node or ranks))} if ranks > 1 else {}
            command = [verb, "--config", config, *arguments, *(of_rank[int(rank)] if of_rank else ())]
            jobs.append(stack.enter_context(ForkedJob(command, {"FAULT": fault} | place | (env or {}), **options)))
        end_together(stack, jobs)
        yield jobs
        assert_struck(fault, *jobs)


def run_ranks(config, *arguments, status=0, **options):
    """Wait for every rank, and return the first."""
    with started_ranks(config, *arguments, **options) as jobs:
        for job in jobs:
            job.finish(status)
        return jobs[0]


def train_in_turn(runs, ranks=2):
    """Trains each of `runs`, which are pairs of a config file and its overrides, in the same processes."""
    words = []
    for config, overrides in runs:
        words += [faults.AND, "run", "--config", config]
        for override in overrides:
            words += ["--set", override]
    return run_ranks(*words[3:], ranks=ranks)  # which begins with `run --config` itself


def steadytune(*arguments, status=0, cwd=None, env=None):
    with ForkedJob(arguments, env, cwd) as job:
        return job.finish(status)
