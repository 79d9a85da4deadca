"""Finding out which ranks see the same storage. Host names, paths and even URLs cannot tell."""

import uuid
from contextlib import suppress

from trainer.cluster.control_plane import Team
from trainer.storage import Location, StorageError


def ranks_sharing(team: Team, folder: Location, owner: int = 0) -> list[int]:
    """The ranks whose `folder` is the very one that `owner` has. If it is read-only, only `owner` is known to."""
    if team.size == 1:
        return [0]
    # A name that no host has looked up before, so that none has cached its absence.
    token = folder / team.lead(lambda: f".{uuid.uuid4().hex}.partial")
    if team.rank == owner:
        with suppress(StorageError):
            token.write(b"")
    team.barrier()
    sees = team.poll(team.rank == owner or token.exists(), bool)
    if team.rank == owner:
        with suppress(StorageError):
            token.remove()
    return [rank for rank in range(team.size) if sees[rank]]
