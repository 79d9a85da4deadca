import errno
import math
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from trainer import activity
from trainer.storage.base import FileInfo, Location, StorageError, is_hidden

_UNFINISHED = ".partial"


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path
    parallel_reads = 4

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, relative: str) -> Self:
        return type(self)(self.path / relative)

    @property
    def address(self) -> str:
        return os.path.normpath(self.path.absolute())

    def info(self) -> FileInfo | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _file_info(self.path.name, status) if stat.S_ISREG(status.st_mode) else None

    def exists(self) -> bool:
        return self.path.exists()

    def files(self) -> list[FileInfo]:
        with self._explaining("list"):
            return sorted(_walk(self.path, "", frozenset())) if self.path.is_dir() else []

    def free_bytes(self) -> int:
        path = self.path.absolute()
        usage = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists()))
        return usage.free if usage.total else sys.maxsize  # some mounted stores report no size at all

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def read(self) -> bytes:
        return self.path.read_bytes()

    def read_range(self, start: int, size: int) -> bytes:
        # Not mmap: its page faults hold the GIL, so a slow network disk would stall the loop and the heartbeats.
        with self.open() as file:
            file.seek(start)
            return file.read(size)

    def write(self, data: bytes) -> None:
        self.replace_by(lambda unfinished: unfinished.write_bytes(data))

    def upload(self, file: Path) -> None:
        self.replace_by(lambda unfinished: shutil.copyfile(file, unfinished))

    def append(self, data: bytes) -> None:
        with self._explaining("write"), self.path.open("ab") as file:
            file.write(data)

    def remove(self) -> None:
        with self._explaining("remove"), suppress(FileNotFoundError):
            if self.path.is_dir():
                # Renamed first, so that a crash leaves no half-removed folder under its real name.
                shutil.rmtree(self.path.rename(self._temporary_sibling()))
            else:
                self.path.unlink()

    def draft(self) -> Self:
        return type(self)(self.path.with_name(f".{self.path.name}{_UNFINISHED}"))

    def publish(self, draft: Self) -> None:
        with self._explaining("write"):
            self.remove()
            draft.path.rename(self.path)
            _sync(self.path.parent)

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """A folder for a library to fill, which replaces this one if the block succeeds."""
        draft = self.draft()
        draft.remove()
        with self._explaining("write"):
            draft.path.mkdir(parents=True)
            try:
                yield draft
                for written in draft.path.rglob("*"):
                    _sync(written)
                self.publish(draft)
            finally:
                shutil.rmtree(draft.path, ignore_errors=True)

    def remove_unfinished(self, before: float = math.inf) -> None:
        """Remove the partial files that killed writers left directly in this folder. No writer may still be active."""
        for leftover in self.path.glob(f".*{_UNFINISHED}"):
            with suppress(FileNotFoundError):
                if leftover.stat().st_mtime < before:
                    type(self)(leftover).remove()

    def replace_by(self, fill: Callable[[Path], object]) -> None:
        unfinished = self._temporary_sibling()
        with self._explaining("write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                fill(unfinished)
                _sync(unfinished)
                unfinished.replace(self.path)
            finally:
                unfinished.unlink(missing_ok=True)
            _sync(self.path.parent)

    def _temporary_sibling(self) -> Path:
        return self.path.with_name(f".{uuid.uuid4().hex}{_UNFINISHED}")

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(
                    f"Cannot {action} {self}: the disk is full. Everything finished so far is kept; "
                    "free some space and run the same command again."
                ) from error
            raise StorageError(f"Cannot {action} {self}: {error}") from error


def _file_info(path: str, status: os.stat_result) -> FileInfo:
    # The change time catches a replacement by `cp -p` or `rsync -t`, which restore the modification time.
    stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return FileInfo(path, status.st_size, stamp, status.st_mtime)


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[FileInfo]:
    real_folder = folder.resolve()
    if real_folder in ancestors:  # a link back up the tree
        return
    activity.note_transfer()
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name) or entry.name == "lost+found":
            continue
        if entry.is_dir():
            with suppress(FileNotFoundError):  # another job has just removed it
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real_folder})
        elif entry.is_file() or entry.is_symlink():  # a dangling link is listed, so that reading it reports it
            with suppress(FileNotFoundError):
                yield _file_info(prefix + entry.name, entry.stat(follow_symlinks=entry.is_file()))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
