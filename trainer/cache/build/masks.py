"""Finding each image's mask, among files that are listed and hashed as images are."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from trainer.cache.index import Record
from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.sources import Container, list_source
from trainer.errors import UsageError

ALPHA = "alpha"


class Mask(NamedTuple):
    container: Container
    record: Record
    is_alpha: bool


def list_masks(config: Config, index: int) -> list[Container]:
    path = config.data.sources[index].mask
    if path in (None, ALPHA):
        return []
    if not config.locate(path).exists():
        raise UsageError(f"data.sources.{index}.mask should be `alpha` or a folder, but there is no {path}.")
    as_source = SourceConfig(path=path, caption="", folder_repeats=False)
    sources = [as_source] * (index + 1)  # so that its files keep their source's number
    data = config.data.model_copy(update={"sources": sources})
    listing = list_source(config.model_copy(update={"data": data}), index)
    return [container for container in listing.containers if container.kind == "image"]


class Masks:
    def __init__(self, config: Config, files: Iterable[Container], records: dict[Container, list[Record]]) -> None:
        self._sources, self._records = config.data.sources, records
        self._files = {_name(file, ""): file for file in files}

    def of(self, container: Container, record: Record) -> Mask | None:
        """The image's mask, or None if it needs none. Raises ValueError if its mask is missing or unusable."""
        wanted = self._sources[container.root.source].mask
        if wanted in (None, ALPHA):
            return Mask(container, record, is_alpha=True) if wanted and record.transparent else None
        if (file := self._files.get(name := _name(container, record.member))) is None:
            raise ValueError(f"it has no mask named {name[1]}")
        (mask,) = self._records[file]
        if mask.problem:
            raise ValueError(f"its mask {file.name()} cannot be used: {mask.problem}")
        if abs(mask.height / mask.width * record.width / record.height - 1) > 0.02:
            raise ValueError(f"its mask {file.name()} has another shape, {mask.width} x {mask.height}")
        return Mask(file, mask, is_alpha=False)


def _name(container: Container, member: str) -> tuple[int, str]:
    """The image's source number, and its path in that source without the extension."""
    path = PurePosixPath(member or container.path or container.root.label.rpartition("/")[2])
    return container.root.source, str(path.with_suffix(""))
