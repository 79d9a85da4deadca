"""Files on a disk or in an object store, behind one interface: `Location`."""

from collections.abc import Mapping
from typing import Any

from trainer.base.redaction import without_secrets
from trainer.storage.errors import DiskError, StorageError, explaining
from trainer.storage.local import LocalLocation, local_path
from trainer.storage.location import FileInfo, Location, is_url
from trainer.storage.placing import write_beside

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
    """The location of a path or URL. The other arguments are the config's `storage_options` and `storage` keys."""
    if not is_url(path):
        return LocalLocation(local_path(path.removeprefix("file://")))

    # fsspec takes a tenth of a second to import, which a wrong config should not wait for.
    from trainer.storage.remote import RemoteLocation
    from trainer.storage.retries import Deadlines, client_for

    client = client_for(path, options, Deadlines(timeout, patience))
    return RemoteLocation(client, client.root, without_secrets(path).rstrip("/"))
