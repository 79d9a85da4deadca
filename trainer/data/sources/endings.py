"""The references that lie among their targets, and are told by a word in their names.

With the word `before`, the reference of `a.jpg` is `a.before.png`, `a_before.png`, `a/before.png` or `before/a.png`.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from trainer.config.schema import SourceConfig
from trainer.data.sources.base import without_extension

# A closed list, or `cat_black.png` would take the reference of `cat.png`.
_TARGET_WORDS = "after|targets?|tgt|edit|edited|outputs?|results?|gt"


def bare_entries(source: SourceConfig) -> list[str]:
    """The entries of `references` that are a column or a word. One that is also a folder here is that folder."""
    return [entry for entry in source.references if "/" not in entry and not Path(entry).exists()]


def owner_of(name: str, word: str) -> str | None:
    """The name without the word and its extension, if it has the word. A position in a list may follow the word."""
    pattern = re.escape(word.lstrip("._-"))
    match = re.fullmatch(rf"(.*[^/])[._/-]{pattern}(\.\w+)?", name, re.IGNORECASE)
    stem = match[1] if match else without_extension(name)
    owner = _without_folder(stem, pattern)
    return owner if match or owner != stem else None


def is_reference(name: str, words: Iterable[str]) -> bool:
    return any(owner_of(name, word) for word in words)


def owner_names(stem: str) -> list[str]:
    """What a target's partners may be named after, best first. `a_after` and `after/a` are `a` too."""
    short = re.sub(rf"(?<=[^/])[._/-]({_TARGET_WORDS})$", "", stem, flags=re.IGNORECASE)
    return list(dict.fromkeys([stem, short, _without_folder(short, f"{_TARGET_WORDS}|images?")]))


def _without_folder(path: str, pattern: str) -> str:
    return re.sub(rf"(?<![^/])({pattern})/", "", path, count=1, flags=re.IGNORECASE)
