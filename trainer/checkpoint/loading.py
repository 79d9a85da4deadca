"""Reading a checkpoint into a job: each file is read once, by one rank, and each rank receives only its shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.base.errors import RunError
from trainer.checkpoint.files import in_rounds
from trainer.checkpoint.format import Checkpoint, DamagedCheckpoint
from trainer.cluster.control_plane import ControlPlane
from trainer.parallel.shards import Layout, ShardExchange

_Header = dict[str, tuple[tuple[int, ...], str]]
"""Each tensor's shape and dtype."""
Lengths = Callable[[str], Sequence[int] | None]
"""Gives a tensor's `Layout.lengths`, by its name."""


@dataclass(frozen=True)
class Loader:
    """Every rank makes every call, and all raise `DamagedCheckpoint` together."""

    checkpoint: Checkpoint
    control: ControlPlane
    exchange: ShardExchange
    readers: Sequence[int]

    def shards(self, group: str, lengths: Lengths) -> Iterator[tuple[str, Tensor]]:
        """This rank's shards of a group's tensors."""
        rounds = in_rounds(group, self.checkpoint.files_of(group), self.readers)
        with closing(map_ahead(self._read, rounds, threads=1, ahead=1)) as reads:
            for files, own in zip(rounds, reads, strict=True):
                held = {rank: _layouts(header, lengths) for rank, header in self._headers(files, own).items()}
                yield from self.exchange.scatter(held, own or {})
                activity.current().advance(len(files))

    def _read(self, files: dict[int, str]) -> dict[str, Tensor] | None:
        """This rank's file of a round, or None if it is damaged."""
        try:
            return self.checkpoint.load(files[self.control.rank]) if self.control.rank in files else {}
        except DamagedCheckpoint:
            return None

    def _headers(self, files: dict[int, str], own: dict[str, Tensor] | None) -> dict[int, _Header]:
        headers: list[_Header | None] = self.control.all_gather(None if own is None else _header(own), _Header | None)
        if failed := [rank for rank in files if headers[rank] is None]:
            reader, file = self.control.members[failed[0]], files[failed[0]]
            # Passing over a checkpoint lets it be pruned, so one host's stale view of a file server must not decide.
            if damage := self.control.on_rank0(lambda: self.checkpoint.damage_in(file)):
                raise DamagedCheckpoint(damage)
            raise RunError(
                f"Rank {reader} found {self.checkpoint.folder / file} missing or damaged, but rank 0 finds it intact. "
                "Check that host's mount. The same command resumes."
            )
        return {rank: headers[rank] or {} for rank in files}


def _header(tensors: dict[str, Tensor]) -> _Header:
    return {name: (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in tensors.items()}


def _layouts(header: _Header, lengths: Lengths) -> dict[str, Layout]:
    return {
        name: Layout(torch.Size(shape), getattr(torch, dtype), lengths(name)) for name, (shape, dtype) in header.items()
    }
