"""status.json: the state of the run in an output folder. Rank 0 rewrites it every few seconds while it is alive."""

import json
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel

from trainer.base.digests import digest_values
from trainer.storage import DiskError, Location

STATUS, INCIDENT = "status.json", "incident.json"

WAITING_FOR_SPACE = "waiting for disk space"

State = Literal["running", "stopped", "failed", "lost", "done"]


class Status(BaseModel):
    state: State
    step: int = 0
    steps: int | None = None
    """None until the run has counted its samples."""
    skipped_steps: int = 0
    phase: str | None = None
    seconds_left: float | None = None
    message: str = ""
    """Why the run has stopped or failed, or what it is waiting for."""
    updated: float = 0
    lost_after: float = 0
    """The seconds without an update after which the run counts as lost."""
    job: str = ""
    """The id of the attempt that wrote this."""
    machine: str = ""
    pid: int = 0

    def encode(self) -> bytes:
        content = self.model_dump()
        return json.dumps(content | {"checksum": digest_values(content)}, indent=2).encode()


def read_status(root: Location) -> Status | None:
    """The state as it is now, which a run that died could not record. None if the file is missing or unusable."""
    try:
        content = dict(json.loads((root / STATUS).read() if (root / STATUS).info() else "{}"))
        if content.pop("checksum") != digest_values(content):
            return None
        status = Status.model_validate(content)
    except (DiskError, FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
        return None
    if status.state != "running":
        return status
    ended = {"phase": None, "seconds_left": None}
    with suppress(DiskError, FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
        if (incident := json.loads((root / INCIDENT).read()))["job"] == status.job:
            message = f"{incident['cause']} {incident['remedy']}".strip()
            return status.model_copy(update=ended | {"state": "failed", "message": message})
    if time.time() > status.updated + status.lost_after or (status.machine == this_machine() and has_ended(status.pid)):
        message = f"It was last heard from while {status.phase}. It was killed, frozen or cut off from this folder."
        return status.model_copy(update=ended | {"state": "lost", "message": message})
    return status


def this_machine() -> str:
    """The host's name and the namespace in which its pids count, since containers may share a name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}".strip()


def has_ended(process: psutil.Process | int) -> bool:
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
