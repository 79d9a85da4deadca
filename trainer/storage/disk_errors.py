"""The operating system's errors, as messages with the file and the remedy."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from trainer.storage.base import StorageError

_FULL = "the disk is full", "To go on, free some space and run the same command again."
_DENIED = "permission is denied", "Check its owner and mode, and those of the folders above it."
_NOT_A_FOLDER = "a file stands where a folder should be", "Move that file away, or choose another path."
_EXPLANATIONS = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.ENOTDIR: _NOT_A_FOLDER,
    errno.EEXIST: _NOT_A_FOLDER,
    errno.EISDIR: ("it is a folder", "Move it away, or choose another path."),
    errno.ENOENT: ("it, or a folder above it, does not exist", "Check the path, and any links in it."),
    errno.ELOOP: ("its links form a loop", "Mend or remove them."),
    errno.EROFS: ("the file system is read-only", "Mount it for writing, or choose another path."),
    errno.ENAMETOOLONG: ("its name is too long", "Choose a shorter one."),
    errno.EFBIG: ("the file would be too large", "Raise `ulimit -f`, or use another file system."),
    errno.EMFILE: ("too many files are open", "Raise `ulimit -n`."),
}
_CHECK_THE_DISK = "Check the disk or its mount, and run the same command again."


class DiskError(StorageError):
    """One local file cannot be read or written. Unlike a store's outage, that says nothing about the others."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """The cause alone, without the file and the remedy."""

    @property
    def is_full(self) -> bool:
        return self.reason == _FULL[0]


def explained(action: str, place: object, error: OSError) -> DiskError:
    """The DiskError that `explaining` raises for this error."""
    reason, remedy = _EXPLANATIONS.get(error.errno or 0, (error.strerror or str(error), _CHECK_THE_DISK))
    explanation = DiskError(f"Cannot {action} {place}: {reason}. {remedy}", reason)
    explanation.__cause__ = error
    return explanation


@contextmanager
def explaining(action: str, place: object, *, unless: type[OSError] | tuple[()] = ()) -> Iterator[None]:
    """Turn the block's OS errors into a DiskError that begins "Cannot `action` `place`"."""
    try:
        yield
    except unless:
        raise
    except OSError as error:
        raise explained(action, place, error) from error
    except SafetensorError as error:
        if not (number := re.search(r"\(os error (\d+)\)", str(error))):  # the library keeps only Rust's wording
            raise
        raise explained(action, place, OSError(int(number[1]), os.strerror(int(number[1])))) from error
