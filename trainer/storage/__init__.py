"""Files on a disk or in an object store, behind one interface."""

from collections.abc import Mapping
from typing import Any

from trainer.base.redaction import without_secrets
from trainer.storage.base import FileInfo, Location, StorageError
from trainer.storage.disk_errors import DiskError, explaining
from trainer.storage.local import LocalLocation, local_path
from trainer.storage.placing import write_beside
from trainer.storage.urls import is_url

__all__ = [
    "DiskError",
    "FileInfo",
    "LocalLocation",
    "Location",
    "StorageError",
    "explaining",
    "is_url",
    "local_path",
    "locate",
    "without_secrets",
    "write_beside",
]


def locate(path: str, options: Mapping[str, Any], *, timeout: float, patience: float) -> Location:
    if not is_url(path):
        return LocalLocation(local_path(path.removeprefix("file://")))
    # fsspec takes a tenth of a second to import, which a wrong config should not wait for.
    from trainer.storage.calls import Deadlines, caller_for
    from trainer.storage.remote import RemoteLocation

    caller = caller_for(path, options, Deadlines(timeout, patience))
    return RemoteLocation(caller, caller.root, without_secrets(path).rstrip("/"))
