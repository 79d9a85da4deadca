"""Finding each image's mask, among files that are listed and hashed as images are."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from trainer.cache.index import Record
from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.sources import Container, list_source
from trainer.data.sources.finding import split_pattern
from trainer.data.sources.leftovers import masked_by
from trainer.errors import UsageError
from trainer.text import count, name_some

log = logging.getLogger(__name__)

ALPHA = "alpha"


class Mask(NamedTuple):
    container: Container
    record: Record
    is_alpha: bool


def list_masks(config: Config, index: int, images: list[Container]) -> list[Container]:
    path = config.data.sources[index].mask
    if path in (None, ALPHA):
        return []
    if not config.locate(path).exists():
        raise UsageError(f"data.sources.{index}.mask should be `alpha` or a folder, but there is no {path}.")
    as_source = SourceConfig(path=path, folder_repeats=False, include_all=True)
    sources = [as_source] * (index + 1)  # so that its files keep their source's number
    data = config.data.model_copy(update={"sources": sources})
    listing = list_source(config.model_copy(update={"data": data}), index, only_images=True)
    files = [container for container in listing.containers if container.kind == "image"]
    folder, _ = split_pattern(config, config.data.sources[index].path)
    is_own_folder = config.locate(folder).address == config.locate(path).address
    return _among_images(files, images, index) if is_own_folder else files


def _among_images(files: list[Container], used: list[Container], index: int) -> list[Container]:
    """The masks in the source's own folder, which are told from its images by their names."""
    masks = {file: name for file in files if (name := masked_by(_name(file, "")[1]))}
    if not masks:
        raise UsageError(
            f"data.sources.{index}.mask is the source's own folder, but nothing there is named like a mask: "
            "for a.jpg, a-masklabel.png, a_mask.png or masks/a.png. Add masks, or unset it."
        )
    images = {_name(file, "", base=True)[1] for file in files if file not in masks}
    unused = {_name(file, "")[1] for file in files} - {_name(file, "")[1] for file in used}  # such as another split's
    return [file for file, name in masks.items() if PurePosixPath(name).name in images and name not in unused]


class Masks:
    def __init__(self, config: Config, files: Iterable[Container], records: dict[Container, list[Record]]) -> None:
        self._sources, self._records = config.data.sources, records
        own = {_name(file, ""): file for file in files}
        self._files = {(source, masked_by(name) or name): file for (source, name), file in own.items()} | own
        # Other trainers pair by the base name alone, which is safe where only one image and one mask have it.
        masks = set(own.values())
        images = [(c, record.member) for c in records if masks and c not in masks for record in records[c]]
        namesakes = Counter(_name(*image, base=True) for image in images)
        by_base: dict[tuple[int, str], list[Container]] = {}
        for (source, name), file in own.items():
            by_base.setdefault((source, PurePosixPath(masked_by(name) or name).name), []).append(file)
        self._by_base = {name: file for name, (file, *others) in by_base.items() if namesakes[name] == 1 and not others}

        self._roots = {(file.root.source, file.root.address) for file in masks}
        if whole := [c.name(member) for c, member in images if self._is_optional(c) and not self._find(c, member)]:
            log.warning("No mask for %s, trained whole: %s.", count(len(whole), "image"), name_some(sorted(whole), 3))

    def of(self, container: Container, record: Record) -> Mask | None:
        """The image's mask, or None if it needs none. Raises ValueError if its mask is missing or unusable."""
        wanted = self._sources[container.root.source].mask
        if wanted in (None, ALPHA):
            return Mask(container, record, is_alpha=True) if wanted and record.transparent else None
        if (file := self._find(container, record.member)) is None:
            if self._is_optional(container):
                return None
            raise ValueError(f"it has no mask named {_name(container, record.member)[1]}")
        (mask,) = self._records[file]
        if mask.problem:
            raise ValueError(f"its mask {file.name()} cannot be used: {mask.problem}")
        if abs(mask.height / mask.width * record.width / record.height - 1) > 0.02:
            raise ValueError(f"its mask {file.name()} has another shape, {mask.width} x {mask.height}")
        return Mask(file, mask, is_alpha=False)

    def _find(self, container: Container, member: str) -> Container | None:
        return self._files.get(_name(container, member)) or self._by_base.get(_name(container, member, base=True))

    def _is_optional(self, container: Container) -> bool:
        """Whether the masks lie beside the images, where OneTrainer keeps them only for the images that need one."""
        return (container.root.source, container.root.address) in self._roots


def _name(container: Container, member: str, *, base: bool = False) -> tuple[int, str]:
    """The image's source number, and its path in that source, or its `base` name, without the extension."""
    path = PurePosixPath(member or container.path or container.root.label.rpartition("/")[2])
    return container.root.source, path.stem if base else str(path.with_suffix(""))
