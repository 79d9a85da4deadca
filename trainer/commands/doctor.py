"""`steadytune doctor`: examine this machine, or read a failed run's log. What it looks for is in `diagnosis/`."""

import gzip
import os
import shutil
import sys
import zlib
from collections import deque
from dataclasses import dataclass
from typing import IO

import psutil

from trainer.base.errors import UsageError
from trainer.base.text import decode_leniently
from trainer.diagnosis.machine import Hazard, Machine, describe_machine, hazards_of
from trainer.diagnosis.symptoms import Finding, recognise

_BLOCK_BYTES = 1 << 20
_BLOCKS_AT_EACH_END = 8


@dataclass(frozen=True)
class MachineReport:
    machine: Machine
    hazards: list[Hazard]
    gpu_problems: list[str]
    free_memory_bytes: int
    free_disk_bytes: int
    """The free space in the working folder."""
    network_interfaces: list[str]
    compiler: str | None
    """The path of the C++ compiler that `train.compile` would use, or None if there is none."""


@dataclass(frozen=True)
class LogReport:
    findings: list[Finding]
    is_empty: bool


def examine_machine() -> MachineReport:
    machine = describe_machine()
    return MachineReport(
        machine=machine,
        hazards=hazards_of(machine),
        gpu_problems=_gpu_problems(),
        free_memory_bytes=psutil.virtual_memory().available,
        free_disk_bytes=shutil.disk_usage(".").free,
        network_interfaces=list(psutil.net_if_addrs()),
        compiler=shutil.which(os.environ.get("CXX", "g++")),
    )


def _gpu_problems() -> list[str]:
    """Start each of the host's GPUs, and return each different problem once."""
    # These import torch, which reading a log does not need.
    from trainer.base import devices
    from trainer.diagnosis.gpus import why_none_is_seen, why_unusable

    problems = [why_unusable(devices.accelerator(index)) for index in range(devices.accelerator_count())]
    if not problems:
        problems = [why_none_is_seen()]
    return [problem for problem in dict.fromkeys(problems) if problem]


def examine_log(file: str) -> LogReport:
    """Find the known failures in a log, which may be gzipped. The file `-` is standard input."""
    try:
        with _open_log(file) as stream:
            text = decode_leniently(_head_and_tail(stream))
    except (EOFError, OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {file}: {reason}.") from None
    return LogReport(recognise(text), is_empty=not text.strip())


def _open_log(file: str) -> IO[bytes] | gzip.GzipFile:
    if file == "-":
        return sys.stdin.buffer
    if file.endswith(".gz"):
        return gzip.open(file, "rb")
    return open(file, "rb")  # noqa: PTH123 (Path would take an empty name for the working folder)


def _head_and_tail(stream: IO[bytes] | gzip.GzipFile) -> bytes:
    """Keep only the head and the tail of a long log, which hold its set-up and its failure."""
    head = stream.read(_BLOCK_BYTES * _BLOCKS_AT_EACH_END)
    tail: deque[bytes] = deque(maxlen=_BLOCKS_AT_EACH_END)
    while block := stream.read(_BLOCK_BYTES):
        tail.append(block)
    return head + b"".join(tail)
