"""Listing and reading the data that `data.sources` names."""

import logging
from collections.abc import Collection, Iterator

from trainer.config import Config
from trainer.data.images import IMAGE_EXTENSIONS
from trainer.data.sources.base import (
    CaptionPart,
    Container,
    ImagePart,
    Kind,
    LeftOut,
    Listing,
    Part,
    bad_part,
    extension,
)
from trainer.data.sources.finding import find_files, of_split, split_pattern
from trainer.data.sources.folder import list_images, read_image_file
from trainer.data.sources.hub import is_hub_id
from trainer.data.sources.metadata import is_metadata
from trainer.data.sources.tars import TAR_SUFFIXES, name_members, read_tar
from trainer.errors import UsageError
from trainer.storage import DiskError, FileInfo, Location, without_secrets
from trainer.text import count, name_some

__all__ = [
    "CaptionPart",
    "Container",
    "ImagePart",
    "LeftOut",
    "Listing",
    "Part",
    "check_sources_exist",
    "list_source",
    "name_neighbours",
    "read_parts",
]

log = logging.getLogger(__name__)

_KINDS: dict[Kind, str] = {"tar": "tar shard", "table": "table", "image": "image"}


def check_sources_exist(config: Config) -> None:
    """Raise if a source is missing. It is quick, so that it can run before torch's import and any download."""
    if not config.data.sources:
        raise UsageError("data.sources is required, such as --set data.sources.0.path=photos.")
    for index, source in enumerate(config.data.sources):
        folder, pattern = split_pattern(config, source.path)
        if source.generate or is_hub_id(source.path) or (pattern and "://" in folder):
            continue
        if not (location := config.locate(folder)).exists():
            raise UsageError(
                f"data.sources.{index}.path is {without_secrets(source.path)}, but {location.address} does not exist.\n"
                "Put images there, each with its caption in a .txt file of the same name, or point elsewhere:\n"
                f"  --set data.sources.{index}.path=/path/to/photos"
            )


def list_source(config: Config, index: int) -> Listing:
    """List a source as images, tar shards or tables, whichever most of its files are."""
    source, found = config.data.sources[index], find_files(config, index)
    by_kind: dict[Kind, list[FileInfo]] = {kind: [] for kind in _KINDS}
    for file in found.files:
        if kind_of_file := _kind_of(file.path or found.root.label):
            by_kind[kind_of_file].append(file)
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    if not by_kind[kind]:
        holds = name_some([file.path or "only itself" for file in found.files]) if found.files else "nothing"
        raise UsageError(
            f"data.sources.{index}: no images, tar shards or tables in {found.root.label}. It holds {holds}."
        )
    for other, files in by_kind.items():
        if files and other != kind and (kind, other) != ("tar", "table"):  # img2dataset puts a table beside each shard
            examples = name_some([file.path for file in files], 3)
            log.warning(
                "%s is read as %ss, which leaves out %s: %s. A source of their own, with a pattern, would use them.",
                *(found.root.label, _KINDS[kind], count(len(files), _KINDS[other]), examples),
            )

    files = by_kind[kind]
    if not is_hub_id(source.path) and (source.split or kind != "image"):
        files = of_split(found, files, source.split)
    if kind == "image":
        left_out = set(by_kind[kind]) - set(files)
        rest = [file for file in found.files if file not in left_out]
        return list_images(found._replace(files=rest, is_selection=found.is_selection or bool(left_out)), source)
    return Listing([Container(kind, found.root, file.path, file.stamp, file.size) for file in files])


def read_parts(container: Container, config: Config, only: Collection[str] | None = None) -> Iterator[Part]:
    """A container's images and captions. With `only`, its other images and its captions may be left out."""
    source = config.data.sources[container.root.source]
    if container.kind == "image":
        yield from read_image_file(container, config.locate(container.root.path), source)
        return
    location = _locate(container, config)
    try:
        with location.open() as file:
            if container.kind == "tar":
                yield from read_tar(file, container.name(), source, only)
            else:
                from trainer.data.sources.tables import read_table

                yield from read_table(file, location, source, only)
    except (OSError, DiskError) as error:
        yield bad_part("", error)


def name_neighbours(listing: Listing, config: Config) -> list[str]:
    """The names of the files found besides images, for the message when no image has a caption."""
    first = listing.containers[0]
    if first.kind != "tar":
        return listing.other_files
    with _locate(first, config).open() as file:
        return [name for name in name_members(file, 6) if extension(name) not in IMAGE_EXTENSIONS]


def _kind_of(path: str) -> Kind | None:
    if extension(path) in IMAGE_EXTENSIONS:
        return "image"
    if path.lower().endswith(TAR_SUFFIXES):
        return "tar"
    return "table" if extension(path) in ("parquet", "arrow") and not is_metadata(path) else None


def _locate(container: Container, config: Config) -> Location:
    root = config.locate(container.root.path)
    return root / container.path if container.path else root
