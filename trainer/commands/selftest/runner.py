"""Running the checks in turn, on every rank of a job. These processes leave the devices to the checks' own."""

import logging
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from trainer.base import activity
from trainer.base.devices import SHOWING_NONE, accelerator_count, showing_only
from trainer.cluster.control_plane import ControlPlane, join_job
from trainer.cluster.health.incident import name_ranks
from trainer.cluster.topology import SEPARATE_TASKS, Topology
from trainer.commands.selftest.checks import CHECKS, DEVICE, REFERENCE, Check, Outcome
from trainer.commands.selftest.processes import CheckProcess
from trainer.config import Config

log = logging.getLogger(__name__)

_MOST_AHEAD = 4
_OF_THE_LAUNCHER = re.compile("ACCELERATE_(?!USE_CPU)|TORCHELASTIC_|FSDP_|MASTER_")
_OF_THE_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def run_checks(only: Collection[str], seconds: float) -> dict[Check, Outcome]:
    """Every rank calls this, and gets the outcomes of all."""
    chosen = [check for check in CHECKS if not only or check.name in only or check == REFERENCE]
    environment, topology = dict(os.environ), Topology.from_environment()
    folder, outcomes = Path(tempfile.mkdtemp(prefix="steadytune-selftest-")), dict[Check, Outcome]()
    reason = "it needs several ranks"
    config = Config.model_validate({"output_dir": str(folder), "model": {"path": "none"}})
    try:
        with join_job(config, use_cpu=True) as control, activity.phase("checking", len(chosen)) as phase:
            runnable = [check for check in chosen if control.size > 1 or not check.needs_ranks]
            with closing(_started_ahead(runnable, folder, environment, topology, control)) as started:
                for check, process in started:
                    outcomes[check] = _run_everywhere(check, process, seconds * check.slowness, control)
                    log.info("%s: %s", check.name, outcomes[check].result)
                    phase.advance()
                    if check in (REFERENCE, DEVICE) and outcomes[check].result == "failed":
                        reason = f"the check `{check.name}` failed"
                        break
    finally:
        if any(outcome.result == "failed" for outcome in outcomes.values()):
            log.warning("The checks' logs are in %s on %s.", folder, topology.host)
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return {check: outcomes.get(check, Outcome("skipped", reason)) for check in chosen}


def _started_ahead(
    checks: Sequence[Check], folder: Path, environment: Mapping[str, str], topology: Topology, control: ControlPlane
) -> Generator[tuple[Check, CheckProcess], None, None]:
    ahead = min(len(os.sched_getaffinity(0)) // control.ranks_on_this_host - 1, _MOST_AHEAD)
    with ExitStack() as running:
        processes: list[CheckProcess] = []
        for number, check in enumerate(checks):
            for coming in checks[len(processes) : number + 1 + max(ahead, 0)]:
                own = _environment_for(coming, environment, topology)
                processes.append(running.enter_context(CheckProcess(coming, checks, folder, own)))
            yield check, processes[number]


def _environment_for(check: Check, inherited: Mapping[str, str], topology: Topology) -> dict[str, str]:
    """A check is a job of its own: of all the ranks, or of one process on this rank's device."""
    own = {name: value for name, value in inherited.items() if not _OF_THE_LAUNCHER.match(name)}
    own["NVIDIA_TF32_OVERRIDE"] = "0"  # so that fp32 is the CPU's fp32
    if check.needs_ranks:
        return own
    own = {name: value for name, value in own.items() if name not in _OF_THE_RANK} | {SEPARATE_TASKS: "1"}
    if check == REFERENCE:
        return own | SHOWING_NONE | {"ACCELERATE_USE_CPU": "true"}
    index = topology.gpu_index(visible := accelerator_count())
    return own | showing_only(index) if index < visible else own


def _run_everywhere(check: Check, process: CheckProcess, seconds: float, control: ControlPlane) -> Outcome:
    process.await_imports()
    control.barrier()
    variables = {}
    if check.needs_ranks:
        address = control.members[0].address or os.environ["MASTER_ADDR"]
        variables = {"MASTER_ADDR": address, "MASTER_PORT": str(control.on_rank0(_free_port, int))}
    outcomes = control.all_gather(process.run(variables, seconds), Outcome)
    failed = [rank for rank, outcome in enumerate(outcomes) if outcome.result == "failed"]
    if not failed or control.size == 1:
        return outcomes[0]
    culprits = name_ranks([control.members[rank] for rank in failed])
    return Outcome("failed", f"on {culprits}: {outcomes[failed[0]].detail}")


def _free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]
