"""Which run may write to an output folder.

On a disk, a lock keeps a second run out. An object store has no lock that ends with its holder, so there the later run
takes over once it has passed its checks, and the earlier one writes nothing more.
"""

import errno
import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trainer.errors import RunError, UsageError
from trainer.status import read_status
from trainer.storage import LocalLocation, Location
from trainer.storage.remote import RemoteLocation

_PATIENCE_SECONDS = 10  # the ranks of a killed job take a moment to go
_LEASE_SECONDS = 150  # a file server keeps a lost host's locks until its lease ends, by default after 90 s


class TakenOver(RunError):
    """Another run now owns the output."""


class Ownership:
    def __init__(self, root: Location, job: str) -> None:
        """`job` is the same on all ranks."""
        self._root, self._lock, self._token = root, root / ".lock", job.encode()
        self._loss: TakenOver | None = None
        self.is_claimed = False
        self.root = _Guarded(**vars(root), check=self._check) if isinstance(root, RemoteLocation) else root
        """The folder, through which nothing can be written unless this job owns it."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """On a disk, keep a second run out, and clear away what a killed one left half written."""
        if not isinstance(root := self._root, LocalLocation):
            yield
            return
        try:
            root.path.mkdir(parents=True, exist_ok=True)
            lock = (root.path / ".lock").open("a")
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {root}: {error.strerror}.") from None
        with lock:
            self._acquire(lock)
            for folder in (root, root / "checkpoints", root / "export"):
                folder.remove_unfinished()
            yield

    def is_vacant(self) -> bool:
        """Whether a claim would disturb no other run."""
        if isinstance(self._root, LocalLocation) or not self._lock.info():
            return True
        status = read_status(self._root)
        return status is not None and status.state != "running"

    def claim(self) -> None:
        if not isinstance(self._root, LocalLocation):
            self._lock.write(self._token)
        self.is_claimed = True

    def raise_if_lost(self) -> None:
        """Raise if any write has found another owner. It asks the store nothing."""
        if self._loss:
            raise self._loss

    def _check(self) -> None:
        self.raise_if_lost()
        try:
            what = "A later run has taken over" if self._lock.read() != self._token else None
        except FileNotFoundError:
            what = "Something has removed this run's .lock from"
        if what:
            self._loss = TakenOver(f"{what} {self._root}, so this run stops without saving.")
            raise self._loss

    def _acquire(self, lock: IO[str]) -> None:
        began = time.monotonic()
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):  # a file system without locks
                    return None
            if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
                status = read_status(self._root)
                if waited > _LEASE_SECONDS or not status or status.state not in ("failed", "lost"):
                    raise UsageError(f"Another run is writing to {self._root}. Stop it, or choose another output_dir.")
            time.sleep(0.2)


@dataclass(frozen=True, kw_only=True)
class _Guarded(RemoteLocation):
    check: Callable[[], None]

    def write(self, data: bytes) -> None:
        self.check()
        super().write(data)

    def upload(self, file: Path) -> None:
        self.check()
        super().upload(file)

    def remove(self) -> None:
        self.check()
        super().remove()
