"""The errors of disks and object stores, as messages that name the file and the remedy."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from safetensors import SafetensorError

from trainer.base.errors import RunError


class StorageError(RunError):
    """The storage refused or did not answer. A file that is merely absent raises FileNotFoundError instead."""


class StorageRefusal(StorageError):
    """An error that a retry would not fix: the URL or the credentials are wrong."""

    exit_status = 2


class DiskError(StorageError):
    """One local file cannot be read or written. Unlike a store's outage, that says nothing about other files."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """The cause alone, without the file and the remedy, such as "permission is denied"."""

    @property
    def is_full(self) -> bool:
        return self.reason == _FULL.reason


class _Explanation(NamedTuple):
    reason: str
    remedy: str


_FULL = _Explanation("the disk is full", "To go on, free some space and run the same command again.")
_DENIED = _Explanation("permission is denied", "Check its owner and mode, and those of the folders above it.")
_NOT_A_FOLDER = _Explanation("a file stands where a folder should be", "Move that file away, or choose another path.")
_EXPLANATIONS = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.ENOTDIR: _NOT_A_FOLDER,
    errno.EEXIST: _NOT_A_FOLDER,
    errno.EISDIR: _Explanation("it is a folder", "Move it away, or choose another path."),
    errno.ENOENT: _Explanation("it, or a folder above it, does not exist", "Check the path, and any links in it."),
    errno.ELOOP: _Explanation("its links form a loop", "Mend or remove them."),
    errno.EROFS: _Explanation("the file system is read-only", "Mount it for writing, or choose another path."),
    errno.ENAMETOOLONG: _Explanation("its name is too long", "Choose a shorter one."),
    errno.EFBIG: _Explanation("the file would be too large", "Raise `ulimit -f`, or use another file system."),
    errno.EMFILE: _Explanation("too many files are open", "Raise `ulimit -n`."),
}
_CHECK_THE_DISK = "Check the disk or its mount, and run the same command again."


@contextmanager
def explaining(action: str, place: object, *, unless: type[OSError] | tuple[()] = ()) -> Iterator[None]:
    """Turn the block's OS errors into a DiskError such as "Cannot write out/a.png: the disk is full. To go on, ...".

    An error of the type `unless` is raised as it is.
    """
    try:
        yield
    except unless:
        raise
    except OSError as error:
        raise as_disk_error(action, place, error) from error
    except SafetensorError as error:
        match = re.search(r"\(os error (\d+)\)", str(error))  # the library keeps only Rust's wording
        if not match:
            raise
        code = int(match[1])
        raise as_disk_error(action, place, OSError(code, os.strerror(code))) from error


def as_disk_error(action: str, place: object, error: OSError) -> DiskError:
    """The DiskError that begins "Cannot <action> <place>", and has the OS error as its cause."""
    unknown = _Explanation(error.strerror or str(error), _CHECK_THE_DISK)
    reason, remedy = _EXPLANATIONS.get(error.errno or 0, unknown)
    disk_error = DiskError(f"Cannot {action} {place}: {reason}. {remedy}", reason)
    disk_error.__cause__ = error
    return disk_error
