"""A lock for one host, so that only one of its processes downloads or unpacks a file."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from huggingface_hub import constants

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.base.errors import RunError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 5  # the ranks of one job often wait for each other a moment


class _Holder(NamedTuple):
    """The process that holds a lock, and its last sign of progress. It writes both to a file beside the lock."""

    name: str = "another process"
    progress: str = ""


def assets_folder() -> Path:
    """The folder of locks and unpacked models. It lies beside the hub's downloads, so that HF_HOME moves both."""
    return Path(constants.HF_ASSETS_CACHE, "steadytune")


@contextmanager
def host_lock(*what: str) -> Iterator[None]:
    """Hold the lock named by `what`. The hub has its own locks, but those show neither a holder nor its progress."""
    path = assets_folder() / "locks" / digest_values(*what)
    lock = FileLock(path)
    notice = path.with_suffix(".holder")
    with ExitStack() as held:
        with suppress(OSError):  # a cluster's shared downloads may be read-only
            _acquire(lock, notice)
            held.callback(lock.release)
            _announce(notice)
            held.enter_context(activity.on_change(lambda: activity.current().last_progress, lambda: _announce(notice)))
        yield


def _acquire(lock: FileLock, notice: Path) -> None:
    while not _try_to_acquire(lock):
        holder = _read_holder(notice)
        task = activity.current().name
        # The watchdog names the phase, and so the holder, if `distributed.stall_timeout` is the shorter limit.
        with activity.phase(f"waiting for {holder.name} to finish {task}") as phase:
            if _wait_for(holder, lock, notice, phase):
                return


def _wait_for(holder: _Holder, lock: FileLock, notice: Path, phase: activity.Phase) -> bool:
    """Wait for as long as `holder` makes progress. Returns False if the lock has passed to a third process."""
    # Time is counted in polls, since the clock runs on while both processes are suspended.
    polls = 0
    idle_polls = 0
    while not _try_to_acquire(lock):
        polls += 1
        idle_polls += 1
        latest = _read_holder(notice)
        if latest != holder and latest.progress:
            phase.advance(0)
            if latest.name != holder.name:
                return False
            holder = latest
            idle_polls = 0
        if polls == _QUIET_SECONDS / _POLL_SECONDS:
            log.info("Still %s", phase.name)
        if idle_polls * _POLL_SECONDS > _PATIENCE_SECONDS:
            raise RunError(
                f"Gave up {phase.name}: it has made no progress for {_PATIENCE_SECONDS:g} s, and may be suspended. "
                f"Let it continue, or end it, and run the same command again. It holds {lock.lock_file}."
            )
    return True


def _try_to_acquire(lock: FileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(_POLL_SECONDS)
    return lock.is_locked


def _announce(notice: Path) -> None:
    with suppress(OSError):
        notice.write_text(f"process {os.getpid()} on {socket.gethostname()}\n{activity.current().last_progress}")


def _read_holder(notice: Path) -> _Holder:
    with suppress(OSError, ValueError):  # it is being rewritten
        name, progress = notice.read_text().splitlines()
        return _Holder(name, progress)
    return _Holder()
