"""Distributing tasks over the ranks, so that rank 0's code reads as if it ran alone."""

import math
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
"""A function of one list of items. Its type annotations say how the items and its result travel as JSON."""

ROUND_ITEMS = 1 << 14
"""The most items that one call should hand to each rank, so that rank 0 never holds all the work at once."""

_STOP = b""
_NO_RESULT = b""


class WorkerPool:
    """While rank 0 is in `run`, the other ranks serve the tasks that it sends them."""

    def __init__(self, control: ControlPlane, tasks: Sequence[Task], ranks: Sequence[int]) -> None:
        """Every rank gives the same `tasks` in the same order. Only `ranks` get work, and the first must be rank 0."""
        self._control = control
        self._tasks = list(tasks)
        self._ranks = list(ranks)
        self._last_phase: activity.Phase | None = None

    @property
    def size(self) -> int:
        """The number of ranks that get work."""
        return len(self._ranks)

    def run(self, main: Callable[[], Result], result_type: type[Result]) -> Result:
        """Run `main` on rank 0 while the other ranks serve tasks. Every rank calls this, and gets the result."""
        if self._control.is_rank0:
            result = main()
            self._control.scatter([_STOP] * self._control.size)
        else:
            self._serve()
        return self._control.on_rank0(lambda: result, result_type)

    def map_shares(self, task: Callable[[list[Item]], Result], items: list[Item]) -> list[Result]:
        """Divide `items` among the ranks, and return the result of `task` from each rank that got some.

        The ranks work in rank 0's current phase. Over several calls in one phase, their counts of progress add up.
        """
        edges = [math.ceil(len(items) * number / self.size) for number in range(self.size + 1)]
        shares = [items[start:end] for start, end in pairwise(edges)]  # contiguous: neighbours often share a file
        results = self._dispatch(task, dict(zip(self._ranks, shares, strict=True)))
        return list(results.values())

    def on_each(self, task: Callable[[list[Item]], Result], items: list[Item]) -> dict[int, Result]:
        """Every working rank's result of `task` on the same `items`, by rank."""
        return self._dispatch(task, dict.fromkeys(self._ranks, items))

    def mismatched_ranks(self, task: Callable[[list[Item]], Result], items: list[Item]) -> list[Member]:
        """The ranks whose result of `task` on the same `items` differs from rank 0's."""
        if self.size == 1:
            return []
        results = self.on_each(task, items)
        return [self._control.members[rank] for rank, result in results.items() if result != results[0]]

    def exclude(self, members: list[Member]) -> None:
        """Give these ranks no more work."""
        self._ranks = [rank for rank in self._ranks if self._control.members[rank] not in members]

    def _dispatch(self, task: Callable[[list[Item]], Result], shares: dict[int, list[Item]]) -> dict[int, Result]:
        """On rank 0: send each rank its share, run rank 0's own, and collect the results by rank."""
        others_have_work = any(share for rank, share in shares.items() if rank != 0)
        if not others_have_work:
            return {0: task(shares[0])} if shares[0] else {}

        items_codec, result_codec = _codecs(task)
        phase = activity.current()
        continues_phase = phase is self._last_phase
        self._last_phase = phase
        header = f"{self._tasks.index(task)}\n{int(continues_phase)}\n{phase.name}\n".encode()
        requests = [header + items_codec.dump_json(shares.get(rank, [])) for rank in range(self._control.size)]
        self._control.scatter(requests)

        results = {0: task(shares[0])}
        for rank, reply in enumerate(self._control.gather(_NO_RESULT)):
            if reply != _NO_RESULT:
                results[rank] = result_codec.validate_json(reply)
        return results

    def _serve(self) -> None:
        """On the other ranks: answer each request of `_dispatch`, until rank 0 sends `_STOP`."""
        done = 0  # in all requests of the phase so far, since rank 0 adds up the counts in the heartbeats
        with activity.phase("waiting for rank 0 to fill the cache"):
            while (request := self._control.scatter([])) != _STOP:
                task_number, continues_phase, phase_name, items_json = request.split(b"\n", 3)
                task = self._tasks[int(task_number)]
                items_codec, result_codec = _codecs(task)
                if not int(continues_phase):
                    done = 0
                with activity.phase(phase_name.decode(), done=done) as phase:
                    share = items_codec.validate_json(items_json)
                    reply = result_codec.dump_json(task(share)) if share else _NO_RESULT
                    self._control.gather(reply)
                done = phase.done


def _codecs(task: Task) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    items_type, result_type = get_type_hints(task).values()
    return codec_of(items_type), codec_of(result_type)
