"""What every kind of source has in common: files that hold one image or many."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainer.results import Skipped


@dataclass(frozen=True, slots=True)
class Container:
    """A file that holds images. It is found by listing alone, and is read only if its stamp is new."""

    kind: Literal["image"]
    source: int
    """Its position in `data.sources`."""
    path: str
    stamp: str
    size: int
    sidecar: str | None = None
    """The path of its caption file."""


class Member(NamedTuple):
    """One image of a container. Both callables may run on any thread, and raise ValueError for a bad input."""

    name: str
    read_image: Callable[[], bytes]
    read_caption: Callable[[], str | None]


@dataclass
class Listing:
    containers: list[Container] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    """Neither images nor their captions. They are shown when no image or no caption is found."""


def extension(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""
