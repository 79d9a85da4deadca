"""What every kind of source has in common: files that hold one image or many."""

import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, Literal, NamedTuple

from trainer.base.results import Skipped
from trainer.storage import DiskError, FileInfo, Location

Kind = Literal["image", "tar", "table"]

CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt", "tags")


class Root(NamedTuple):
    """The folder that a source's files lie in."""

    source: int
    """The source's index in `data.sources`."""
    path: str
    """The folder's path or URL, which may hold credentials."""
    label: str
    """The path without credentials, for messages."""
    address: str
    """The address under which the cache's index records the folder's files."""


@dataclass(frozen=True, slots=True)
class Container:
    """A file that holds images. It is found by listing alone, and is read only if its stamp is new."""

    kind: Kind
    root: Root
    path: str
    stamp: str
    size: int
    sidecars: tuple[str, ...] = ()
    """The paths of its caption files. The first that is not blank is used."""
    caption: str | None = None
    """The caption from a metadata file. It takes precedence over a sidecar."""
    fallback_caption: str | None = None
    repeats: int = 1
    archive: FileInfo | None = None
    """The zip that holds it and its sidecars. The zip's path is the start of theirs."""

    def name(self, member: str = "") -> str:
        return "/".join(filter(None, (self.root.label, self.path, member)))


class Found(NamedTuple):
    """A source's files."""

    root: Root
    location: Location
    files: list[FileInfo]
    is_selection: bool = False
    """Whether `files` is only part of the folder, so that its metadata may name other files."""
    unreadable: tuple[Skipped, ...] = ()
    """The subfolders and archives that could not be listed."""
    loops: tuple[str, ...] = ()
    """The paths of the links that lead to themselves or to a folder above them."""
    archives: Mapping[str, FileInfo] = {}
    """The zip that holds each file, by the file's path."""

    def name(self, path: str) -> str:
        return f"{self.root.label}/{path}".encode(errors="replace").decode()

    def left_out(self, what: str, paths: Iterable[str], advice: str) -> "LeftOut":
        return LeftOut(self.root.source, what, tuple(map(self.name, sorted(paths))), advice)


class ImagePart(NamedTuple):
    """One image or video of a container. `read` may run on any thread, and raises ValueError for a bad input."""

    member: str
    read: Callable[[], bytes]
    is_covered: bool = True
    """Whether the container's stamp covers this image. If not, every run reads it again."""
    file: Location | None = None
    """The file that holds only this, if there is one. A video is streamed from it."""

    def open(self) -> BinaryIO:
        return self.file.open() if self.file else io.BytesIO(self.read())


class CaptionPart(NamedTuple):
    """The caption of the image `member`, which may come before or after it."""

    member: str
    read: Callable[[], str | None]


Part = ImagePart | CaptionPart


class LeftOut(NamedTuple):
    """Files of one sort that a source holds and that are deliberately not trained on."""

    source: int
    what: str
    """A singular noun phrase, such as "mask"."""
    names: tuple[str, ...]
    advice: str
    """One sentence on why they are left out, and how to use them."""


@dataclass
class Listing:
    containers: list[Container] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    masks: list[Container] = field(default_factory=list)
    references: dict[tuple[int, str], list[Container]] = field(default_factory=dict)
    """The image files of each entry of a source's `references`, by the source's index and that entry."""
    named_references: dict[tuple[Container, str], list[Container | str]] = field(default_factory=dict)
    """The references that a metadata column names, by their target and that column. Text is a name with no file."""
    other_files: list[str] = field(default_factory=list)
    """The files that are neither images nor their captions. They are shown when no image or no caption is found."""
    unusable_metadata: list[str] = field(default_factory=list)
    """A sentence on each file that seems to hold the captions that images lack, but cannot be used."""

    @property
    def files(self) -> list[Container]:
        """Everything that has to be scanned."""
        return [*self.containers, *self.masks, *(file for files in self.references.values() for file in files)]


def extension(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def without_extension(name: str) -> str:
    return name.rpartition(".")[0]


def find_column(columns: Iterable[str], chosen: str | None, usual: Iterable[str]) -> str | None:
    """The column that the user has chosen, or else the first of the usual ones, ignoring case."""
    exact = list(columns)
    if chosen in exact:
        return chosen
    loose = {_normalised(column): column for column in reversed(exact)}
    return next((loose[name] for name in map(_normalised, [chosen] if chosen else usual) if name in loose), None)


def bad_part(member: str, reason: str | OSError | DiskError) -> ImagePart:
    def refuse() -> bytes:
        raise ValueError(reason) if isinstance(reason, str) else reason

    return ImagePart(member, refuse)


def _normalised(column: str) -> str:
    return "".join(filter(str.isalnum, column.casefold()))
