"""Converting what the other trainers' data sets have in common. Their resolutions are shared by all sources here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key

ONLY_VALIDATION = "images that are only for validation are left out; add them as a source with `validation: true`"
PRIOR_PREDICTION = "these images are trained on here, not the base model's prediction for them"
RANDOM_CROPS = 4
"""The cached crops that stand in for a new random one in each epoch."""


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


def put_resolutions(draft: Draft, choices: Sequence[tuple[list[int], Key]]) -> None:
    """Convert the data sets' lists of resolutions. The first list wins, and its largest becomes `data.resolution`."""
    ordered = [(sorted(set(sides), reverse=True), key) for sides, key in choices]
    draft.put_shared("data.resolution", [(sides[0], key) for sides, key in ordered])
    draft.put_shared("data.extra_resolutions", [(sides[1:], key) for sides, key in ordered])


def side_of_area(width: int, height: int) -> int:
    return round(math.sqrt(width * height))


def check_caption_extension(extension: Key) -> None:
    if extension.value.lstrip(".") not in ("txt", "caption"):
        extension.lose("sidecars must end in .txt or .caption here")
    extension.ignore("sidecars are found automatically")
