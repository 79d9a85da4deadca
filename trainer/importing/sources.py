"""Converting resolutions: the other trainers have one per data set, and here all sources share them."""

from dataclasses import dataclass
from typing import Any

from trainer.importing.draft import Draft
from trainer.importing.keys import Key


@dataclass(frozen=True)
class Sized:
    source: dict[str, Any]
    side: int | None
    key: Key


def put_sources(draft: Draft, entries: list[Sized]) -> None:
    by_side: dict[int | None, list[dict[str, Any]]] = {}
    for entry in entries:
        by_side.setdefault(entry.side, []).append(entry.source)
    first, *others = by_side.values() or [[]]
    if others and None not in by_side and all(sources == first for sources in others):
        side, *extra = by_side
        draft.put("data.resolution", side, *(entry.key for entry in entries if entry.side == side))
        draft.put("data.extra_resolutions", extra, *(entry.key for entry in entries if entry.side != side))
        draft.sources = first
    else:
        draft.put_shared("data.resolution", [(entry.side, entry.key) for entry in entries])
        draft.sources = [entry.source for entry in entries]
