"""Running the checks in turn, on every rank of a job.

Each check has a process of its own, so that one that hangs or crashes can be killed and named. The ranks themselves
never touch a GPU.
"""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from trainer.base import activity
from trainer.base.devices import SHOWING_NONE, accelerator_count, showing_only
from trainer.cluster.control_plane import ControlPlane, join_job
from trainer.cluster.incident import name_ranks
from trainer.cluster.topology import SEPARATE_TASKS, Topology
from trainer.commands.selftest import worker
from trainer.commands.selftest.checks import CHECKS, DEVICE, REFERENCE, Check, CheckOutcome
from trainer.config import Config

log = logging.getLogger(__name__)

_MOST_PROCESSES_AHEAD = 4
_IMPORT_SECONDS = 600  # from a cold network disk
_EXIT_SECONDS = 10
_LAUNCHER_VARIABLES = re.compile("ACCELERATE_(?!USE_CPU)|TORCHELASTIC_|FSDP_|MASTER_")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def run_checks(only: Collection[str], timeout: float) -> dict[Check, CheckOutcome]:
    """Run the checks of these names, or all if there are none. Every rank calls this, and gets the same outcomes."""
    chosen = [check for check in CHECKS if not only or check.name in only or check == REFERENCE]
    environment = dict(os.environ)  # before `join_job` changes it
    topology = Topology.from_environment()
    folder = Path(tempfile.mkdtemp(prefix="steadytune-selftest-"))
    config = Config.model_validate({"output_dir": str(folder), "model": {"path": "none"}})
    outcomes: dict[Check, CheckOutcome] = {}
    why_skipped = "it needs several ranks"
    try:
        with join_job(config, use_cpu=True) as control, activity.phase("checking", len(chosen)) as phase:
            runnable = [check for check in chosen if control.size > 1 or not check.needs_ranks]
            with closing(_started_ahead(runnable, folder, environment, topology, control)) as processes:
                for check, process in processes:
                    outcome = _run_on_all_ranks(check, process, timeout * check.timeout_factor, control)
                    outcomes[check] = outcome
                    log.info("%s: %s", check.name, outcome.result)
                    phase.advance()
                    if check in (REFERENCE, DEVICE) and outcome.result == "failed":
                        why_skipped = f"the check `{check.name}` failed"
                        break
    finally:
        if any(outcome.result == "failed" for outcome in outcomes.values()):
            log.warning("The checks' logs are in %s on %s.", folder, topology.host)
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return {check: outcomes.get(check, CheckOutcome("skipped", why_skipped)) for check in chosen}


class _CheckProcess:
    """A check's process. It imports the libraries at once, but uses no device until `run` is called."""

    def __init__(self, check: Check, chosen: Sequence[Check], folder: Path, environment: Mapping[str, str]) -> None:
        self._log = folder / f"{check.name}.log"
        chosen_names = [chosen_check.name for chosen_check in chosen]
        command = [sys.executable, "-P", "-m", worker.__name__, str(folder), check.name, *chosen_names]
        with self._log.open("wb") as log_file:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file, env=environment, bufsize=0
            )

    def await_imports(self) -> None:
        self._await_exit(_IMPORT_SECONDS, or_until=lambda: worker.READY in self._messages())

    def run(self, variables: Mapping[str, str], timeout: float) -> CheckOutcome:
        """Let the process carry out its check with these further environment variables, and then end it."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(dict(variables))}\n".encode())
        self._await_exit(timeout)
        status = self._process.poll()
        self.end()

        if outcomes := [message for message in self._messages() if message != worker.READY]:
            return CheckOutcome(*json.loads(outcomes[-1]))
        if status is None:
            return CheckOutcome("failed", f"it hung: no result after {timeout:g} s")
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return CheckOutcome("failed", f"its process {ending}: {last_line}")

    def end(self) -> None:
        if self._process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
            self._process.wait(_EXIT_SECONDS)

    def _messages(self) -> list[str]:
        return re.findall(rf"^{worker.PREFIX}(.+)$", self._log.read_text(errors="replace"), re.MULTILINE)

    def _await_exit(self, timeout: float, or_until: Callable[[], bool] | None = None) -> None:
        deadline = time.monotonic() + timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            if or_until and or_until():
                return
            time.sleep(0.05)


def _started_ahead(
    checks: Sequence[Check], folder: Path, environment: Mapping[str, str], topology: Topology, control: ControlPlane
) -> Generator[tuple[Check, _CheckProcess], None, None]:
    """Yield each check with its process. Spare cores start the next ones, as imports take longer than most checks."""
    spare_cores = len(os.sched_getaffinity(0)) // control.ranks_on_this_host - 1
    ahead = max(min(spare_cores, _MOST_PROCESSES_AHEAD), 0)
    processes: list[_CheckProcess] = []
    with ExitStack() as cleanup:
        for number, check in enumerate(checks):
            for coming in checks[len(processes) : number + 1 + ahead]:
                process = _CheckProcess(coming, checks, folder, _environment_for(coming, environment, topology))
                cleanup.callback(process.end)
                processes.append(process)
            yield check, processes[number]


def _environment_for(check: Check, inherited: Mapping[str, str], topology: Topology) -> dict[str, str]:
    """The variables that make a check a job of its own: of all the ranks, or of one process on this rank's device."""
    environment = {name: value for name, value in inherited.items() if not _LAUNCHER_VARIABLES.match(name)}
    environment["NVIDIA_TF32_OVERRIDE"] = "0"  # so that fp32 is the CPU's fp32
    if check.needs_ranks:
        return environment

    for name in _RANK_VARIABLES:
        environment.pop(name, None)
    environment[SEPARATE_TASKS] = "1"
    if check == REFERENCE:
        return environment | SHOWING_NONE | {"ACCELERATE_USE_CPU": "true"}
    visible_gpus = accelerator_count()
    index = topology.gpu_index(visible_gpus)
    if index < visible_gpus:
        environment |= showing_only(index)
    return environment


def _run_on_all_ranks(check: Check, process: _CheckProcess, timeout: float, control: ControlPlane) -> CheckOutcome:
    """Run the check on every rank at the same time. It fails if it fails on any."""
    process.await_imports()
    control.barrier()
    variables = {}
    if check.needs_ranks:
        variables["MASTER_ADDR"] = control.members[0].address or os.environ["MASTER_ADDR"]
        variables["MASTER_PORT"] = str(control.on_rank0(_free_port, int))
    outcomes = control.all_gather(process.run(variables, timeout), CheckOutcome)

    failed_ranks = [rank for rank, outcome in enumerate(outcomes) if outcome.result == "failed"]
    if not failed_ranks or control.size == 1:
        return outcomes[0]
    culprits = name_ranks([control.members[rank] for rank in failed_ranks])
    return CheckOutcome("failed", f"on {culprits}: {outcomes[failed_ranks[0]].detail}")


def _free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]
