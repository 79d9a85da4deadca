"""Sharing out work, so that the leader's code reads as if it ran alone."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from trainer import activity
from trainer.cluster.team import Team

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[list[Any]], Any]

_DISMISSAL = b""


class Crew:
    """While the leader runs `work`, the other ranks carry out the tasks that it shares out.

    A task takes a list of items. Its annotations say how the items and its result travel between ranks.
    """

    def __init__(self, team: Team, tasks: Sequence[Task], *, leader_only: bool = False) -> None:
        self._team, self._tasks = team, list(tasks)
        self.size = 1 if leader_only else team.size

    def work(self, lead: Callable[[], Result], kind: type[Result]) -> Result:
        """Every rank calls this, and gets the result of the leader's `lead`."""
        if self._team.leads:
            result = lead()
            self._team.scatter([_DISMISSAL] * self._team.size)
        else:
            self._serve()
        return self._team.lead(lambda: result, kind)

    def share_out(self, task: Callable[[list[Item]], Result], items: list[Item]) -> list[Result]:
        """Run `task` on each rank's share of `items`, in the current phase. Returns one result for each rank used."""
        if self.size == 1 or len(items) < 2:
            return [task(items)] if items else []
        items_codec, result_codec = _codecs(task)
        # Runs of neighbours, which often lie in one file.
        shares = [
            items[len(items) * rank // self.size : len(items) * (rank + 1) // self.size] for rank in range(self.size)
        ]
        shares.sort(key=len, reverse=True)  # the leader's is never empty
        heading = f"{self._tasks.index(task)}\n{activity.current().name}\n".encode()
        self._team.scatter([heading + items_codec.dump_json(share) for share in shares])
        own = task(shares[0])
        return [own, *(result_codec.validate_json(reply) for reply in self._team.gather(b"")[1:] if reply)]

    def _serve(self) -> None:
        with activity.phase("waiting for rank 0 to fill the cache"):
            while (order := self._team.scatter([])) != _DISMISSAL:
                number, phase_name, payload = order.split(b"\n", 2)
                task = self._tasks[int(number)]
                items_codec, result_codec = _codecs(task)
                with activity.phase(phase_name.decode()):
                    share = items_codec.validate_json(payload)
                    self._team.gather(result_codec.dump_json(task(share)) if share else b"")


def _codecs(task: Task) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    items, result = get_type_hints(task).values()
    return _codec(items), _codec(result)


@cache
def _codec(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
