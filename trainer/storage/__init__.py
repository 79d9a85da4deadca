"""Files on a disk or in an object store, behind one interface."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import UsageError
from trainer.storage.base import FileInfo, Location, StorageError
from trainer.storage.local import LocalLocation

__all__ = ["FileInfo", "LocalLocation", "Location", "StorageError", "is_url", "locate"]


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def locate(path: str, options: Mapping[str, Any] | None = None) -> Location:
    if is_url(path):
        raise UsageError(f"{path.split('://')[0]}:// paths are not supported. Use a folder.")
    return LocalLocation(Path(path.removeprefix("file://")).expanduser())
