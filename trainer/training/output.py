"""The folder that a run writes to."""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Self

from trainer.config import Config
from trainer.errors import UsageError
from trainer.storage import LocalLocation
from trainer.training.checkpoints import Checkpoints

_PATIENCE_SECONDS = 10  # the ranks of a killed job take a moment to go


@dataclass(frozen=True)
class Output:
    root: LocalLocation

    @classmethod
    def of(cls, config: Config) -> Self:
        root = config.locate(config.output_dir)
        if not isinstance(root, LocalLocation):
            raise UsageError("output_dir must be a folder. Only cache.path and the sources can be URLs.")
        return cls(root)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.root / "checkpoints")

    @property
    def export(self) -> LocalLocation:
        return self.root / "export"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep a second run out, and clear away what a killed one left half written."""
        try:
            self.root.path.mkdir(parents=True, exist_ok=True)
            lock = (self.root.path / ".lock").open("a")
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {self.root}: {error.strerror}.") from None
        with lock:
            self._acquire(lock)
            for folder in (self.root, self.root / "checkpoints", self.export):
                folder.remove_unfinished()
            yield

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
