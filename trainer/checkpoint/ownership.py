"""Which run may write to an output folder.

On a disk, a lock keeps a second run out. An object store has no lock that ends with its holder, so there the later run
takes over once it has passed its checks, and the earlier one writes nothing more.

In both, the file `.lock` holds the owner's id, and every write checks it first. So a run whose folder is moved or
removed stops. It neither makes the folder again, nor writes into another run that has been given its name.
A write that has just passed its check at the moment of a takeover still lands.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from trainer.base.errors import RunError, UsageError
from trainer.status import read_status
from trainer.storage import LocalLocation, Location, explaining

_PATIENCE_SECONDS = 10  # the ranks of a killed job take a moment to go
_LEASE_SECONDS = 150  # a file server keeps a lost host's locks until its lease ends, by default after 90 s
_POLL_SECONDS = 0.2


class TakenOver(RunError):
    """The output is no longer this run's: another run owns it, or it was moved or removed."""


class Ownership:
    """One job's hold on an output folder. Rank 0 calls `locked`, `claim` and `sign`, in that order."""

    def __init__(self, root: Location, job: str) -> None:
        """`job` is the job's id, which is the same on all ranks."""
        self._root = root
        self._lock_file = root / ".lock"
        self._job = job.encode()
        self._expected_owner = self._job
        """What `.lock` holds while the folder is this job's. On a disk, that is the last owner's id until `sign`."""
        self._open_lock: BinaryIO | None = None
        self._signing = threading.Lock()
        self._loss: TakenOver | None = None
        self.is_claimed = False
        self.root = root.guarded_by(self._check)
        """The folder, through which nothing can be written unless this job owns it."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """On a disk, keep a second run out, and clear away what a killed one left half written."""
        root = self._root
        if not isinstance(root, LocalLocation):
            yield
            return
        try:
            root.path.mkdir(parents=True, exist_ok=True)
            lock = (root.path / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {root}: {error.strerror}.") from None
        with lock:
            self._acquire(lock)
            self._open_lock = lock
            self._expected_owner = self._lock_file.read()
            if not self._expected_owner:
                self.sign()
            root.remove_unfinished()
            for name in ("checkpoints", "export", "samples"):
                (root / name).remove_unfinished(recursive=True)
            try:
                yield
            except Exception:
                self._check()  # a folder that has gone is the cause, and a file that is missing only its effect
                raise

    def sign(self) -> None:
        """On a disk, put this job's id into `.lock`. It follows the checks, so a refused start changes nothing."""
        if lock := self._open_lock:
            with self._signing, explaining("write", self._lock_file):
                lock.truncate(0)
                lock.write(self._job)
                os.fsync(lock.fileno())
                self._expected_owner = self._job

    def is_vacant(self) -> bool:
        """Whether `claim` would disturb no other run. On a disk it never does, since `locked` has kept others out."""
        if isinstance(self._root, LocalLocation) or not self._lock_file.info():
            return True
        status = read_status(self._root)
        return status is not None and status.state != "running"

    def claim(self) -> None:
        """Become the owner. In an object store, a run that owned the output until now stops at its next write."""
        if not isinstance(self._root, LocalLocation):
            self._lock_file.write(self._job)
        self.is_claimed = True

    def raise_if_lost(self) -> None:
        """Raise if the folder is no longer this job's. A store is not asked: there, only a write finds that out."""
        if self._loss:
            raise self._loss
        if self._open_lock:
            self._check()

    def _check(self) -> None:
        """Raise `TakenOver` unless `.lock` still holds what this job expects."""
        if self._loss:
            raise self._loss
        with self._signing:
            try:
                owner = self._lock_file.read()
            except FileNotFoundError:
                owner = None
            if owner == self._expected_owner:
                return
        if isinstance(self._root, LocalLocation):
            self._loss = TakenOver(
                f"{self._root} was moved or removed while this run wrote to it, so the run stops without saving. "
                "To resume from its last checkpoint, set output_dir to where the folder is now."
            )
        else:
            cause = "A later run has taken over" if owner else "Something has removed this run's .lock from"
            self._loss = TakenOver(f"{cause} {self._root}, so this run stops without saving.")
        raise self._loss

    def _acquire(self, lock: BinaryIO) -> None:
        """Wait a moment for another run's lock, and longer if that run is known to be dead."""
        began = time.monotonic()
        while _is_held_by_another(lock):
            waited = time.monotonic() - began
            if waited > _PATIENCE_SECONDS and (waited > _LEASE_SECONDS or not self._has_holder_died()):
                raise UsageError(f"Another run is writing to {self._root}. Stop it, or choose another output_dir.")
            time.sleep(_POLL_SECONDS)

    def _has_holder_died(self) -> bool:
        status = read_status(self._root)
        return status is not None and status.state in ("failed", "lost")


def _is_held_by_another(lock: BinaryIO) -> bool:
    """Take the lock if it is free. On a file system without locks, nobody holds it.

    `filelock.FileLock` will not do: some of its releases empty the file at each try, which would erase the owner's id.
    """
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
