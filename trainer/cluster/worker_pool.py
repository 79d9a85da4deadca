"""Distributing tasks over the ranks, so that rank 0's code reads as if it ran alone."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from trainer.base import activity
from trainer.cluster.control_plane import ControlPlane, codec_of
from trainer.cluster.rendezvous import Member

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[list[Any]], Any]

_STOP = b""
ROUND_ITEMS = 1 << 14
"""The most items for each rank that a round should have, so that rank 0 never holds all the work."""


class WorkerPool:
    """While rank 0 is in `run`, the other ranks serve the tasks that it sends them.

    A task takes a list of items. Its type annotations determine how the items and its result are serialised.
    """

    def __init__(self, control: ControlPlane, tasks: Sequence[Task], ranks: Sequence[int]) -> None:
        """Only `ranks` get work. The first of them must be rank 0."""
        self._control, self._tasks, self._ranks = control, list(tasks), list(ranks)
        self._last_phase: activity.Phase | None = None

    @property
    def size(self) -> int:
        return len(self._ranks)

    def run(self, main: Callable[[], Result], kind: type[Result]) -> Result:
        """Run `main` on rank 0 while the other ranks serve tasks. Every rank calls this, and gets the result."""
        if self._control.is_rank0:
            result = main()
            self._control.scatter([_STOP] * self._control.size)
        else:
            self._serve()
        return self._control.on_rank0(lambda: result, kind)

    def map_shares(self, task: Callable[[list[Item]], Result], items: list[Item]) -> list[Result]:
        """Run `task` on each rank's share of `items`, in the current phase. Returns one result for each rank used.

        Further calls in the same phase are its rounds, through which the ranks count their progress on.
        """
        ends = [-(-len(items) * number // self.size) for number in range(self.size + 1)]
        shares = [items[start:end] for start, end in pairwise(ends)]  # contiguous: neighbours often share a file
        return list(self._dispatch(task, dict(zip(self._ranks, shares, strict=True))).values())

    def on_each(self, task: Callable[[list[Item]], Result], items: list[Item]) -> dict[int, Result]:
        """Every working rank's result of `task` on the same `items`."""
        return self._dispatch(task, dict.fromkeys(self._ranks, items))

    def mismatched_ranks(self, task: Callable[[list[Item]], Result], items: list[Item]) -> list[Member]:
        """The ranks whose result of `task` on the same `items` differs from rank 0's."""
        results = self.on_each(task, items) if self.size > 1 else {}
        return [self._control.members[rank] for rank, result in results.items() if result != results[0]]

    def exclude(self, members: list[Member]) -> None:
        self._ranks = [rank for rank in self._ranks if self._control.members[rank] not in members]

    def _dispatch(self, task: Callable[[list[Item]], Result], shares: dict[int, list[Item]]) -> dict[int, Result]:
        if not any(share for rank, share in shares.items() if rank != 0):
            return {0: task(shares[0])} if shares[0] else {}
        items_codec, result_codec = _codecs(task)
        phase = activity.current()
        is_continued, self._last_phase = phase is self._last_phase, phase
        header = f"{self._tasks.index(task)}\n{is_continued:d}\n{phase.name}\n".encode()
        self._control.scatter(
            [header + items_codec.dump_json(shares.get(rank, [])) for rank in range(self._control.size)]
        )
        own = task(shares[0])
        replies = enumerate(self._control.gather(b""))
        return {0: own} | {rank: result_codec.validate_json(reply) for rank, reply in replies if reply}

    def _serve(self) -> None:
        done = 0  # in all rounds so far, which is what rank 0 adds up
        with activity.phase("waiting for rank 0 to fill the cache"):
            while (request := self._control.scatter([])) != _STOP:
                number, is_continued, phase_name, payload = request.split(b"\n", 3)
                task = self._tasks[int(number)]
                items_codec, result_codec = _codecs(task)
                with activity.phase(phase_name.decode(), done=done * int(is_continued)) as phase:
                    share = items_codec.validate_json(payload)
                    self._control.gather(result_codec.dump_json(task(share)) if share else b"")
                done = phase.done


def _codecs(task: Task) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    items, result = get_type_hints(task).values()
    return codec_of(items), codec_of(result)
