"""Files on a disk or in an object store, behind one interface."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.storage.base import FileInfo, Location, StorageError
from trainer.storage.local import LocalLocation
from trainer.storage.urls import is_url, without_secrets

__all__ = ["FileInfo", "LocalLocation", "Location", "StorageError", "is_url", "locate", "without_secrets"]


def locate(path: str, options: Mapping[str, Any], *, timeout: float, patience: float) -> Location:
    if not is_url(path):
        return LocalLocation(Path(path.removeprefix("file://")).expanduser())
    # fsspec takes a tenth of a second to import, which a wrong config should not wait for.
    from trainer.storage.calls import Deadlines, caller_for
    from trainer.storage.remote import RemoteLocation

    caller = caller_for(path, options, Deadlines(timeout, patience))
    return RemoteLocation(caller, caller.root, without_secrets(path).rstrip("/"))
