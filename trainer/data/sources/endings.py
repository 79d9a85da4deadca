"""The references that lie among their targets, and are told by their names' endings: `a.before.png` is `a.jpg`'s."""

import re
from collections.abc import Iterable

from trainer.config.schema import SourceConfig
from trainer.data.sources.base import without_extension


def bare_entries(source: SourceConfig) -> list[str]:
    """The entries of `references` that can be a column or an ending, since they are no paths."""
    return [entry for entry in source.references if "/" not in entry]


def owner_of(name: str, ending: str) -> str | None:
    """What comes before the ending, if the name has it. An extension or a position in a list may follow it."""
    match = re.fullmatch(rf"(.*[^/])[._-]{re.escape(ending.lstrip('._-'))}(\.\w+)?", name, re.IGNORECASE)
    return match[1] if match else None


def is_reference(name: str, source: SourceConfig) -> bool:
    return any(owner_of(name, ending) for ending in bare_entries(source))


def owner_names(target: str) -> Iterable[str]:
    """What a target's references may be named after, best first. `a.after.jpg` and `a_after.jpg` are `a` too."""
    stem = without_extension(target) or target
    return dict.fromkeys([stem, re.sub(r"(?<=[^/])[._-][A-Za-z]+$", "", stem)])
