"""Listing and reading the data that `data.sources` names."""

from collections.abc import Collection, Iterator

from trainer.base.errors import UsageError
from trainer.base.text import name_some
from trainer.config import Config
from trainer.config.prompts import PLACEHOLDER
from trainer.config.schema import SourceConfig
from trainer.data.captions import CaptionReader
from trainer.data.clips import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, extensions_read
from trainer.data.sources.base import (
    CaptionPart,
    Container,
    Found,
    ImagePart,
    Kind,
    LeftOut,
    Listing,
    Part,
    bad_part,
    extension,
)
from trainer.data.sources.expansion import ExpansionLimit
from trainer.data.sources.finding import FindFiles, find_files, split_pattern
from trainer.data.sources.folder import list_images, read_image_file
from trainer.data.sources.hub import is_hub_id
from trainer.data.sources.leftovers import find_leftovers
from trainer.data.sources.metadata import is_metadata
from trainer.data.sources.splits import choose_split
from trainer.data.sources.tars import TAR_SUFFIXES, name_members, read_tar
from trainer.data.sources.zips import is_zip, with_members
from trainer.data.variants import mentions
from trainer.storage import DiskError, FileInfo, Location, without_secrets

__all__ = [
    "CaptionPart",
    "Container",
    "FindFiles",
    "ImagePart",
    "LeftOut",
    "Listing",
    "Part",
    "check_sources_exist",
    "find_files",
    "list_source",
    "name_neighbours",
    "read_parts",
]

_KINDS: dict[Kind, str] = {"tar": "tar shard", "table": "table", "image": "image"}


def check_sources_exist(config: Config) -> None:
    """Raise if a source is missing. It is quick, so that it can run before torch's import and any download."""
    if not config.data.sources:
        raise UsageError("data.sources is required, such as --set data.sources.0.path=photos.")
    for index, source in enumerate(config.data.sources):
        folder, pattern = split_pattern(config, source.path)
        if source.generate:
            _check_class_prompt(config, index)
        if source.generate or is_hub_id(source.path) or (pattern and "://" in folder):
            continue
        if not (location := config.locate(folder)).exists():
            raise UsageError(
                f"data.sources.{index}.path is {without_secrets(source.path)}, but {location.address} does not exist.\n"
                "Put images there, each with its caption in a .txt file of the same name, or point elsewhere:\n"
                f"  --set data.sources.{index}.path=/path/to/photos"
            )


def _check_class_prompt(config: Config, index: int) -> None:
    """Class images are generated from the source's caption as it stands, so a mistake in it would be in them all."""
    prompt, trigger = config.data.sources[index].caption or "", config.captions.trigger
    if PLACEHOLDER.search(prompt) or (trigger and mentions(prompt, trigger)):
        raise UsageError(
            f"data.sources.{index}.caption is the prompt for class images, so it should name only the class, "
            "such as `a photo of a dog`. Remove the trigger or the placeholder from it."
        )


def list_source(config: Config, index: int, find: FindFiles, *, only_images: bool = False) -> Listing:
    """List a source as images, tar shards or tables, whichever most of its files are. With none, its zips count.

    With `only_images`, its caption and metadata files are ignored.
    """
    source = config.data.sources[index]
    found = find(index, source.path)
    if not any(_kind_of(file.path or found.root.label, config) for file in found.files):
        found = with_members(found)
    by_kind: dict[Kind, list[FileInfo]] = {kind: [] for kind in _KINDS}
    for file in found.files:
        if kind_of_file := _kind_of(file.path or found.root.label, config):
            by_kind[kind_of_file].append(file)
    kind = _main_kind(by_kind, source)
    if not by_kind[kind]:
        holds = [file.path or "only itself" for file in found.files]
        holds += [f"{item.source} ({item.reason})" for item in found.unreadable]
        raise UsageError(
            f"data.sources.{index}: no {'videos, ' * bool(config.data.frames)}images, tar shards or tables "
            f"in {found.root.label}. "
            f"It holds {name_some(holds) if holds else 'nothing'}."
        )

    if kind != "image" and found.archives:
        names = name_some([found.name(file.path) for file in by_kind[kind]], 3)
        raise UsageError(f"data.sources.{index}: only images are read from a zip, not {names}. Unpack it.")
    if only_images:
        found = found._replace(files=by_kind["image"])

    files, other_splits = choose_split(found, by_kind[kind], source)
    if kind == "image":
        found = found._replace(is_selection=found.is_selection or bool(source.split and files != by_kind[kind]))
        listing = list_images(found, [file.path for file in files], config)
    else:
        listing = Listing([Container(kind, found.root, file.path, file.stamp, file.size) for file in files])
    listing.skipped += found.unreadable
    if other_splits:
        advice = f"Only `train` is used; data.sources.{index}.split chooses another, and include_all=true takes all."
        listing.left_out.append(found.left_out(f"held-out {_KINDS[kind]}", other_splits, advice))
    if found.loops:
        advice = "They lead to themselves or to a folder above them; a link to the images themselves is followed."
        listing.left_out.append(found.left_out("looping link", found.loops, advice))
    if not config.data.frames and (videos := [f.path for f in found.files if extension(f.path) in VIDEO_EXTENSIONS]):
        listing.left_out.append(found.left_out("video", videos, "This model trains on images only."))
    listing.left_out += _of_other_kinds(found, kind, by_kind)
    return listing


def read_parts(container: Container, config: Config, only: Collection[str] | None = None) -> Iterator[Part]:
    """A container's images and captions. With `only`, its other images and its captions may be left out."""
    source, reader = config.data.sources[container.root.source], CaptionReader.of(config, container.root.source)
    if container.kind == "image":
        yield from read_image_file(container, config.locate(container.root.path), reader)
        return
    location = _locate(container, config)
    try:
        with location.open() as file:
            if container.kind == "tar":
                yield from read_tar(file, container, source, reader, only, extensions_read(config.data))
            else:
                from trainer.data.sources.tables import read_table

                limit = ExpansionLimit.of_file(container.size)
                yield from read_table(file, location, limit, source, reader, only, takes_clips=bool(config.data.frames))
    except (OSError, DiskError) as error:
        yield bad_part("", error)


def name_neighbours(listing: Listing, config: Config) -> list[str]:
    """The names of the files found besides images, for the message when no image has a caption."""
    first = listing.containers[0]
    if first.kind != "tar":
        return listing.other_files
    with _locate(first, config).open() as file:
        return [name for name in name_members(file, first.size, 6) if extension(name) not in MEDIA_EXTENSIONS]


def _main_kind(by_kind: dict[Kind, list[FileInfo]], source: SourceConfig) -> Kind:
    counts = {kind: len(files) for kind, files in by_kind.items()}
    if counts["tar"] or counts["table"]:  # an earlier run's samples may outnumber them
        images = [file.path for file in by_kind["image"]]
        counts["image"] -= len(find_leftovers([*images, "a shard"], (), source).sorts)
    return max(counts, key=counts.__getitem__)


def _of_other_kinds(found: Found, kind: Kind, by_kind: dict[Kind, list[FileInfo]]) -> list[LeftOut]:
    unused = (kind, "table") if kind == "tar" else (kind,)  # img2dataset puts a table beside each shard
    others = {_KINDS[other]: [file.path for file in files] for other, files in by_kind.items() if other not in unused}
    others["zip archive"] = [file.path for file in found.files if is_zip(file.path)]
    advice = f"This source is read as {_KINDS[kind]}s; a source of their own, with a pattern, would use them."
    return [found.left_out(what, paths, advice) for what, paths in others.items() if paths]


def _kind_of(path: str, config: Config) -> Kind | None:
    if extension(path) in extensions_read(config.data):
        return "image"
    if path.lower().endswith(TAR_SUFFIXES):
        return "tar"
    return "table" if extension(path) in ("parquet", "arrow") and not is_metadata(path) else None


def _locate(container: Container, config: Config) -> Location:
    root = config.locate(container.root.path)
    return root / container.path if container.path else root
