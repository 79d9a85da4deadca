"""The `doctor` command."""

import gzip
import os
import shutil
import sys
import zlib
from collections import Counter, deque
from typing import IO, Annotated

import psutil
import typer

from trainer.base.errors import UsageError
from trainer.base.text import decode_leniently, size
from trainer.cli.invocation import JsonOption, command, print_json, say
from trainer.diagnosis.hazards import hazards_of
from trainer.diagnosis.machine import Machine, describe_machine
from trainer.diagnosis.symptoms import recognise

app = typer.Typer()

_BLOCK_BYTES = 1 << 20
_BLOCKS_AT_EACH_END = 8


@app.command()
def doctor(
    log: Annotated[str | None, typer.Option(metavar="FILE", help="Any trainer's log, or - for standard input.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, or explain a failed run's log."""
    with command(as_json=as_json):
        result = _examine_machine() if log is None else _explain_log(log)
    if as_json:
        print_json(result)


def describe_versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions.items())


def describe_gpus(machine: Machine) -> str:
    gpus = ", ".join(f"{number} x {name}" for name, number in Counter(machine.gpus).items())
    return f"{gpus}, driver {machine.driver or 'unknown'}" if gpus else "none that torch can use"


def _examine_machine() -> dict[str, object]:
    from trainer.diagnosis.gpus import gpu_problems  # imports torch, which reading a log does not need

    machine = describe_machine()
    hazards = hazards_of(machine)
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    problems = gpu_problems()
    rows = {
        "Versions": describe_versions(machine),
        "GPUs": describe_gpus(machine),
        "Memory": f"{size(psutil.virtual_memory().available)} free, /dev/shm {size(machine.shared_memory_bytes or 0)}",
        "Disk": f"{size(shutil.disk_usage('.').free)} free in the working folder",
        "Network": f"{'InfiniBand or RoCE; ' * machine.has_rdma}{', '.join(psutil.net_if_addrs())}",
        "Compiler": compiler or "none, so train.compile will not work",
        "Variables": " ".join(f"{name}={value}" for name, value in machine.variables.items())
        or "none for NCCL or gloo",
    }
    say(*(f"{name:<10} {value}" for name, value in rows.items()), "")
    warnings = [*problems, *(f"{hazard} (Source: {hazard.source})" for hazard in hazards)]
    say(*(f"Warning: {warning}" for warning in warnings), *["No known hazard."] * (not warnings))
    say(
        "`steadytune selftest` tries the GPUs. To test a cluster, add `--phase check` to the command that trains on it."
    )
    described = [hazard.model_dump(include={"problem", "remedy", "source"}) for hazard in hazards]
    return {"machine": machine.model_dump(), "hazards": described, "gpu_problems": problems}


def _explain_log(file: str) -> dict[str, object]:
    try:
        with sys.stdin.buffer if file == "-" else (gzip.open if file.endswith(".gz") else open)(file, "rb") as stream:
            text = decode_leniently(_head_and_tail(stream))
    except (EOFError, OSError, zlib.error) as error:
        raise UsageError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    findings = recognise(text)
    for finding in findings:
        say(
            f"{finding.title}.",
            f"  Log:    {finding.evidence}",
            f"  Cause:  {finding.cause}",
            f"  Remedy: {finding.remedy}",
        )
    if not text.strip():
        say("This log is empty. Errors go to standard error, so save a job's output with `> job.log 2>&1`.")
    elif not findings:
        say(
            "Nothing in this log is recognised. For a hang, run again with NCCL_DEBUG=INFO and give every host's log:",
            "  cat *.log | steadytune doctor --log -",
        )
    return {"findings": findings}


def _head_and_tail(stream: IO[bytes] | gzip.GzipFile) -> bytes:
    """Read only the head and tail of a long log, which hold its set-up and its failure."""
    start = stream.read(_BLOCK_BYTES * _BLOCKS_AT_EACH_END)
    return start + b"".join(deque(iter(lambda: stream.read(_BLOCK_BYTES), b""), _BLOCKS_AT_EACH_END))
