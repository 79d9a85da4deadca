from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from trainer.base.errors import RunError


class StorageError(RunError):
    """The storage refused or did not answer. A file that is merely absent raises FileNotFoundError instead."""


class StorageRefusal(StorageError):
    """An error that a retry would not fix: the URL or the credentials are wrong."""

    exit_status = 2


class FileInfo(NamedTuple):
    path: str
    """The path relative to the listed folder, with forward slashes."""
    size: int
    stamp: str
    """A version string that changes whenever the content does."""
    modified: float


class Location(ABC):
    """A file or folder. Its `str` is safe to print."""

    parallel_reads: int
    """How many reads to keep in flight."""

    @abstractmethod
    def __truediv__(self, relative: str) -> Self: ...

    @property
    @abstractmethod
    def address(self) -> str:
        """The absolute path or URL, which is the same from any working folder."""

    @abstractmethod
    def info(self) -> FileInfo | None:
        """The file's size, stamp and modification time, or None if this is not a file."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def files(self) -> list[FileInfo]:
        """Every file below this folder, sorted, except hidden ones. Empty if there is no such folder."""

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def read_range(self, start: int, size: int) -> bytes:
        """Read `size` bytes from `start`, or fewer if the file ends first."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Create or replace the file, atomically and durably."""

    @abstractmethod
    def upload(self, file: Path) -> None:
        """Like `write`, but from a local file of any size."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file or folder, if it exists."""

    @abstractmethod
    def draft(self) -> Self:
        """The staging folder for this folder. An object store cannot rename, so there it is the folder itself."""

    @abstractmethod
    def publish(self, draft: Self) -> None:
        """Replace this folder with a draft."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
