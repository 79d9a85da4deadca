"""The verdict on a failed job: why it ended and which ranks caused it, as a message and as incident.json."""

import json
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from pydantic import BaseModel

from trainer.base.errors import RunError, UsageError
from trainer.base.text import name_some
from trainer.status import INCIDENT, read_status
from trainer.storage import Location, StorageError

_COLLECTIVES_SHOWN = 8
_RECORD_FIELDS = ("profiling_name", "collective_seq_id", "process_group", "input_sizes", "state", "retired")


class Culprit(BaseModel):
    rank: int
    host: str
    phase: str
    step: int | None = None

    @property
    def doing(self) -> str:
        return f"while {self.phase}" + (f" at step {self.step}" if self.step else "")


class Verdict(BaseModel):
    culprits: list[Culprit]
    cause: str
    remedy: str
    exit_status: int = 1
    raised_by: int | None = None
    """The rank that raised the error, if the failure was an exception."""
    error: str | None = None
    """The full text or traceback of that error."""
    is_incident: bool = True
    """Whether incident.json is written. False for a mistake in the config, or a signal."""
    is_guess: bool = False
    """Whether the store was unreachable, so that this is the view from one side of what may be a network partition."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class Evidence(BaseModel):
    stacks: dict[str, list[str]]
    flight_recorder: list[dict[str, Any]]


class PeerFailure(RunError):
    """The job has failed, possibly on another rank."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict, self.exit_status = verdict, verdict.exit_status


class ClusterError(UsageError):
    """A cluster check failed for `ranks`, which need not include the rank that raises this."""

    def __init__(self, cause: str, remedy: str, ranks: Sequence[int]) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.remedy, self.ranks = cause, remedy, list(ranks)


def name_ranks(ranks: Sequence[Any]) -> str:
    """Format objects that have a rank and a host, as `rank 3 on b` or `ranks 0, 1 on a; 4 on b`."""
    by_host: dict[str, list[str]] = {}
    for item in ranks:
        by_host.setdefault(item.host, []).append(str(item.rank))
    places = [f"{name_some(numbers, 8)} on {host}" for host, numbers in by_host.items()]
    more = f"; and those of {len(places) - 4} more hosts" if len(places) > 4 else ""
    return f"rank{'s' * (len(ranks) > 1)} {'; '.join(places[:4])}{more}"


def collect_evidence() -> Evidence:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # The only way to another thread's stack, and documented despite its name.
    frames = sys._current_frames().items()
    stacks = {
        names.get(ident, str(ident)): [f"{f.filename}:{f.lineno} {f.name}" for f in traceback.extract_stack(frame)]
        for ident, frame in frames
        if ident != threading.get_ident()
    }
    return Evidence(stacks=stacks, flight_recorder=_last_collectives())


def write_incident(
    output: Location, verdict: Verdict, attempt_id: str, began: float, evidence: dict[int, Evidence]
) -> None:
    """Write incident.json, unless another job has owned the output since this one `began`."""
    file = output / INCIDENT
    content = verdict.model_dump(include={"culprits", "cause", "remedy", "error"})
    content |= {"time": round(time.time(), 3), "job": attempt_id}
    content["evidence"] = {rank: found.model_dump() for rank, found in sorted(evidence.items())}
    with suppress(OSError, StorageError):  # the message matters more than the file
        status = read_status(output)
        if status and status.job != attempt_id and (status.state == "running" or status.updated > began):
            return
        if not (verdict.is_guess and file.info() and attempt_id.encode() in file.read()):
            file.write(json.dumps(content, indent=2).encode())


def archive_incident(output: Location) -> None:
    """Move an earlier incident.json to `incidents/`, so that the file is always about the latest start."""
    with suppress(StorageError):  # a record of the past must not keep a run from starting
        if info := (output / INCIDENT).info():
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(min(info.modified, time.time())))
            (output / f"incidents/{stamp}.json").write((output / INCIDENT).read())
            (output / INCIDENT).remove()


def _last_collectives() -> list[dict[str, Any]]:
    # torch reads its flight recorders, one for NCCL and one for gloo, only through these private names.
    found = []
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            with suppress(RuntimeError, ValueError):
                found += json.loads(dump()).get("entries", [])[-_COLLECTIVES_SHOWN:]
    return [{field: entry.get(field) for field in _RECORD_FIELDS} for entry in found]
