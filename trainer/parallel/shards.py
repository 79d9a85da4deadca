"""Moving between shards and whole tensors, so that a tensor is whole only on the rank that writes or reads it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.base import activity


class Layout(NamedTuple):
    """A whole tensor, and how the ranks that hold one copy of it divide it."""

    shape: torch.Size
    dtype: torch.dtype
    lengths: Sequence[int] | None = None
    """How many of its flattened values each of those ranks holds, in their order. None if each holds it whole."""

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def of_shard(self, number: int) -> "Layout":
        return Layout(torch.Size([self.lengths[number]]), self.dtype) if self.lengths else self


class Shard(NamedTuple):
    layout: Layout
    read: Callable[[], Tensor]
    """Gives this rank's values. It may copy or compute them, so it is called only when they are needed."""


@dataclass(frozen=True)
class ShardExchange:
    """Every rank makes every call, and enters the same number of collectives, which the watchdog relies on."""

    rank: int
    device: torch.device
    peers: dist.ProcessGroup | None = None
    """The consecutive ranks that hold one copy of the state between them, if it is sharded."""
    replicas: dist.ProcessGroup | None = None
    """The ranks that hold the same shards as this one, if there are any."""

    def gather(self, wanted: Mapping[int, Mapping[str, Shard]]) -> dict[str, Tensor]:
        """Assemble the tensors that each rank wants. Returns this rank's, as copies on the host."""
        own, whole = wanted.get(self.rank, {}), {}
        if self.peers:
            sharded = {name: shard.layout for name, shard in own.items() if shard.layout.lengths}
            layouts = [[layout.of_shard(n) for layout in sharded.values()] for n in range(self.peers.size())]
            sent = [[s.read() for s in wanted.get(peer, {}).values() if s.layout.lengths] for peer in self._copy()]
            received = list(_unpack(self._all_to_all(sent, layouts).cpu(), chain(*layouts)))
            for number, (name, layout) in enumerate(sharded.items()):
                whole[name] = torch.cat(received[number :: len(sharded)]).view(layout.shape)
        for name in own.keys() - whole.keys():
            whole[name] = own[name].read().to("cpu", copy=True).contiguous()
            activity.current().advance(0)
        return {name: whole[name] for name in own}

    def scatter(
        self, held: Mapping[int, Mapping[str, Layout]], own: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """This rank's shard of every tensor that some rank holds whole. A shard is flat, and on the host."""
        if not (self.peers or self.replicas):
            yield from own.items()
            return
        size = len(self._copy())

        def layouts(rank: int) -> list[Layout]:
            return [layout.of_shard(self.rank % size) for layout in held.get(rank, {}).values()]

        if self.peers:
            split = [
                own[name].flatten().split(list(layout.lengths)) if layout.lengths else [own[name]] * size
                for name, layout in held.get(self.rank, {}).items()
            ]
            sent = [[shards[number] for shards in split] for number in range(size)]
            from_peers = self._all_to_all(sent, list(map(layouts, self._copy())))
        else:
            from_peers = _pack(own[name] for name in held.get(self.rank, {})).to(self.device)
        # Each copy passes on what its own ranks have read, so a byte crosses to another node only once.
        for replica in sorted({rank // size for rank in held}):
            ranks = self._copy(replica * size)
            expected = list(chain(*map(layouts, ranks)))
            data = from_peers if self.rank in ranks else from_peers.new_empty(_nbytes(expected))
            if self.replicas:
                dist.broadcast(data, group=self.replicas, group_src=replica)
            names = (name for rank in ranks for name in held.get(rank, {}))
            yield from zip(names, _unpack(data.cpu(), expected), strict=True)

    def _copy(self, rank: int | None = None) -> range:
        """The ranks that hold one copy of the state with that rank, or with this one."""
        size = self.peers.size() if self.peers else 1
        first = (self.rank if rank is None else rank) // size * size
        return range(first, first + size)

    def _all_to_all(self, sent: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Layout]]) -> Tensor:
        """The bytes of the tensors that are expected from each peer."""
        sizes, data = list(map(_nbytes, expected)), _pack(chain(*sent)).to(self.device)
        dist.all_to_all_single(received := data.new_empty(sum(sizes)), data, sizes, [*map(_nbytes, sent)], self.peers)
        return received


def _nbytes(tensors: Iterable[Tensor | Layout]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _pack(tensors: Iterable[Tensor]) -> Tensor:
    parts = [tensor.flatten().view(torch.uint8) for tensor in tensors if tensor.numel()]
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.empty(0, dtype=torch.uint8)


def _unpack(data: Tensor, layouts: Iterable[Layout]) -> Iterator[Tensor]:
    start = 0
    for layout in layouts:  # each is copied, since its place among the bytes need not suit its dtype
        tensor = torch.empty(layout.shape.numel(), dtype=layout.dtype)
        tensor.view(torch.uint8).copy_(data[start : (start := start + layout.nbytes)])
        yield tensor.view(layout.shape)
