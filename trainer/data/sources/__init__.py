"""Listing and reading the data that `data.sources` names."""

from collections.abc import Iterator

from trainer.config import Config
from trainer.data.sources.base import Container, Listing, Member
from trainer.data.sources.folder import list_images, read_image_file
from trainer.errors import UsageError
from trainer.storage import locate
from trainer.text import name_some

__all__ = ["Container", "Listing", "Member", "check_sources_exist", "list_source", "read_members"]


def check_sources_exist(config: Config) -> None:
    """Quick, so that it can come before any import of torch and any download."""
    if not config.data.sources:
        raise UsageError("data.sources is required, such as --set data.sources.0.path=photos.")
    for index, source in enumerate(config.data.sources):
        location = locate(source.path)
        if not location.exists():
            raise UsageError(
                f"data.sources.{index}.path is {source.path}, but {location.address} does not exist.\n"
                "Put images there, each with its caption in a .txt file of the same name, or point elsewhere:\n"
                f"  --set data.sources.{index}.path=/path/to/photos"
            )


def list_source(config: Config, index: int) -> Listing:
    path = config.data.sources[index].path.rstrip("/")
    listing = list_images(path, locate(path).files(), index)
    if not listing.containers and not listing.skipped:
        raise UsageError(f"data.sources.{index}: no images in {path}. It holds {name_some(listing.other_files)}.")
    return listing


def read_members(container: Container, config: Config) -> Iterator[Member]:
    sidecar = locate(container.sidecar) if container.sidecar else None
    return read_image_file(container, locate(container.path), sidecar)
