"""The folder or URL that a run writes to."""

import errno
import fcntl
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Self

from trainer.checkpoint.format import Checkpoints
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.visibility import ranks_sharing
from trainer.config import Config
from trainer.errors import RunError, UsageError
from trainer.storage import LocalLocation, Location, StorageError

_PATIENCE_SECONDS = 10  # the ranks of a killed job take a moment to go


@dataclass(frozen=True)
class Output:
    root: Location
    writers: list[int] = field(default_factory=lambda: [0])
    """The ranks that see rank 0's folder, after `with_writers`."""
    _token: bytes = field(default_factory=lambda: uuid.uuid4().hex.encode())

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.locate(config.output_dir))

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.root / "checkpoints")

    @property
    def export(self) -> Location:
        return self.root / "export"

    def snapshot(self, step: int) -> Location:
        return self.export / f"step-{step}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep a second run out, and clear away what a killed one left half written."""
        root = self.root
        if not isinstance(root, LocalLocation):
            # A store has no lock that ends with its holder. So the later run wins, and the earlier one stops.
            (root / ".lock").write(self._token)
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

    def check_writable(self) -> None:
        """Try writing to the folder, without disturbing a run that has claimed it."""
        trial = self.root / f".{self._token.decode()}"
        try:
            trial.write(b"")
            trial.remove()
        except StorageError as error:
            raise UsageError(f"output_dir: {error}") from None

    def check_still_ours(self) -> None:
        if not isinstance(self.root, LocalLocation) and (self.root / ".lock").read() != self._token:
            raise RunError(f"A later run has taken over {self.root}, so this one stops without saving.")

    def with_writers(self, control: ControlPlane) -> Self:
        """Find the ranks that see rank 0's folder. Refuses to go on if another host has a later checkpoint."""
        writers = ranks_sharing(control, self.root)
        if len(writers) < control.size:
            newest = control.all_gather(max(self.checkpoints.steps(), default=0), int)
            if max(newest) > newest[0]:
                holder, rank0 = control.members[newest.index(max(newest))], control.members[0]
                raise UsageError(
                    f"Rank {holder} has {self.checkpoints.at(max(newest))}, but rank {rank0} reads the checkpoints, "
                    f"and has {f'only step {newest[0]}' if newest[0] else 'none'} there. Make that host machine 0, "
                    "copy the folder across, or set output_dir to a URL."
                )
        return replace(self, writers=writers)

    def _acquire(self, lock: IO[str]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):  # a file system without locks
                    return None
            if time.monotonic() > deadline:
                raise UsageError(f"Another run is writing to {self.root}. Stop it, or choose another output_dir.")
            time.sleep(0.2)
