"""Finding out which ranks see the same storage. Host names, paths and even URLs cannot tell."""

import uuid
from contextlib import suppress

from trainer.cluster.control_plane import ControlPlane
from trainer.storage import Location, StorageError


def ranks_sharing(control: ControlPlane, folder: Location, owner: int = 0) -> list[int]:
    """The ranks that see the same `folder` as `owner`. For a read-only folder, only `owner` can be confirmed."""
    if control.size == 1:
        return [0]
    # A name that no host has looked up before, so that none has cached its absence.
    token = folder / control.on_rank0(lambda: f".{uuid.uuid4().hex}.partial")
    if control.rank == owner:
        with suppress(StorageError):
            token.write(b"")
    control.barrier()
    sees = control.all_gather(control.rank == owner or token.exists(), bool)
    if control.rank == owner:
        with suppress(StorageError):
            token.remove()
    return [rank for rank in range(control.size) if sees[rank]]
