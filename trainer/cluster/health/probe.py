"""The link probe: run real collectives in child processes, and turn NCCL transports off until they work."""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from trainer.base import activity
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.health.incident import ClusterError, name_ranks
from trainer.cluster.network import choose_interface
from trainer.cluster.rendezvous import store_host
from trainer.config.schema import DistributedConfig
from trainer.diagnosis.machine import nccl_environment
from trainer.diagnosis.symptoms import recognise

log = logging.getLogger(__name__)


class Switch(NamedTuple):
    variable: str
    off: str
    cost: str

    def __str__(self) -> str:
        return f"{self.variable}={self.off}"


SWITCHES = (  # the costliest first
    Switch("NCCL_NET", "Socket", "hosts talk over TCP sockets instead of a network plug-in, such as EFA's or HPC-X's"),
    Switch("NCCL_IB_DISABLE", "1", "hosts talk over TCP sockets instead of InfiniBand or RoCE"),
    Switch("NCCL_P2P_DISABLE", "1", "a host's GPUs talk through its memory instead of NVLink or PCIe"),
    Switch("NCCL_SHM_DISABLE", "1", "GPUs without a direct link talk over the network stack"),
    Switch("NCCL_NVLS_ENABLE", "0", "NVSwitch no longer does the reductions itself"),
    Switch("NCCL_CUMEM_HOST_ENABLE", "0", "host buffers come from /dev/shm, which must be large enough"),
)


class Outcome(BaseModel):
    stage: str
    bytes_per_second: float | None = None
    """The bus bandwidth, or None if the probe failed."""
    has_hung: bool = False
    output: str = ""


class Links(NamedTuple):
    gigabytes_per_second: float
    turned_off: list[str]


def probe_links(control: ControlPlane, limits: DistributedConfig) -> Links | None:
    """Probe the links and export the NCCL settings that work. Call it before the process group is created."""
    choose_interface(control.me.address, [member.address for member in control.members])
    if control.size == 1 or not limits.probe:
        return None

    def attempt(off: Sequence[Switch]) -> list[Outcome]:
        with activity.phase("probing the links"):
            return control.all_gather(_run_child(control, off, limits.probe_timeout), Outcome)

    off: list[Switch] = []
    outcomes = first = attempt(off)
    if any("busy or unavailable" in outcome.output for outcome in first):
        if control.is_rank0:
            log.warning("The links are not probed, because the GPUs allow only one process each (exclusive mode).")
        return None
    if not _passed(first):
        own = {switch.variable for switch in SWITCHES} & set(nccl_environment())
        preset = set().union(*control.all_gather(own, set[str]))
        off = [switch for switch in SWITCHES if switch.variable not in preset and limits.fallback]
        if off and control.is_rank0:
            log.warning("%s Trying again with transports turned off.", _describe(control, first))
        if not off or not _passed(outcomes := attempt(off)):
            raise _failure(control, first, tried=off)
        for switch in list(off):
            if (fewer := [other for other in off if other != switch]) and _passed(better := attempt(fewer)):
                off, outcomes = fewer, better
    os.environ.update({switch.variable: switch.off for switch in off})

    links = Links(min(outcome.bytes_per_second or 0 for outcome in outcomes) / 1e9, list(map(str, off)))
    for switch in off if control.is_rank0 else ():
        log.warning("All ranks use %s, so %s. Export it to skip this search next time.", switch, switch.cost)
    log.info("The links pass all-reduce, all-gather, send and receive, at %.2f GB/s", links.gigabytes_per_second)
    return links


def _run_child(control: ControlPlane, off: Sequence[Switch], seconds: float) -> Outcome:
    program = Path(__file__).with_name("probe_child.py")
    command = [sys.executable, "-P", program, control.fresh_prefix(), control.rank, control.size, control.device]
    environment = {"NCCL_DEBUG": "WARN"} | os.environ | {switch.variable: switch.off for switch in off}
    environment["MASTER_ADDR"] = store_host()
    with tempfile.NamedTemporaryFile() as file:
        child = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment, bufsize=0
        )

        def output() -> str:
            return Path(file.name).read_text(errors="replace")

        try:
            _await(child, lambda: "probe: ready" in output())  # the watchdog reports an import that hangs
            control.barrier()
            deadline = time.monotonic() + seconds
            if child.poll() is None and child.stdin:
                child.stdin.write(b".")
            _await(child, lambda: time.monotonic() > deadline)
            has_hung = child.poll() is None
        finally:
            child.kill()
            child.communicate()
        stage = ["starting", *re.findall(r"^probe: (.*)$", output(), re.MULTILINE)][-1]
        if stage.startswith("passed "):
            return Outcome(stage="passed", bytes_per_second=float(stage.split()[1]))
        child_output = re.sub(r"^probe: .*$", "", output(), flags=re.MULTILINE).strip()
        return Outcome(stage=stage, has_hung=has_hung, output=child_output[-2000:])


def _await(child: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    while child.poll() is None and not condition():
        time.sleep(0.02)


def _passed(outcomes: list[Outcome]) -> bool:
    return all(outcome.bytes_per_second is not None for outcome in outcomes)


def _suspects(outcomes: list[Outcome]) -> list[int]:
    """The ranks with an error of their own, or else those that hung. The rest only lost their connection to them."""
    failed = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome.bytes_per_second is None}
    lost = re.compile(r"Connection (closed|reset)|remote process exited")
    own_error = [rank for rank, outcome in failed.items() if not (outcome.has_hung or lost.search(outcome.output))]
    return own_error or [rank for rank, outcome in failed.items() if outcome.has_hung] or list(failed)


def _describe(control: ControlPlane, outcomes: list[Outcome]) -> str:
    ranks = _suspects(outcomes)
    first = outcomes[ranks[0]]
    last_line = f": {first.output.splitlines()[-1][:300].rstrip('.')}" if first.output and not first.has_hung else ""
    what = f"{'hung' if first.has_hung else 'failed'} in {first.stage}"
    return f"The probe {what} on {name_ranks([control.members[rank] for rank in ranks])}{last_line}."


def _failure(control: ControlPlane, outcomes: list[Outcome], tried: Sequence[Switch]) -> ClusterError:
    ranks = _suspects(outcomes)
    also = f" It did not work with {' '.join(map(str, tried))} either." if tried else ""
    known = recognise(outcomes[ranks[0]].output)
    remedy = "Check the firewall and the interfaces between the hosts, and run `--phase check` with NCCL_DEBUG=INFO."
    return ClusterError(_describe(control, outcomes) + also, known[0].remedy if known else remedy, ranks)
