"""Finding each image's mask, among files that are listed and hashed as images are."""

from pathlib import PurePosixPath
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.cache.index import Record
from trainer.cache.plan.partners import ByStem, is_own_folder, list_partners, stem_of
from trainer.config import Config
from trainer.data.sources import Container, FindFiles
from trainer.data.sources.endings import owner_names
from trainer.data.sources.leftovers import masked_by
from trainer.data.transcript import TranscribedLogger

log = TranscribedLogger(__name__)

ALPHA = "alpha"
_TOLERANCE_SECONDS = 0.05


class Mask(NamedTuple):
    container: Container
    record: Record
    is_alpha: bool


def list_masks(config: Config, index: int, images: list[Container], find: FindFiles) -> list[Container]:
    path = config.data.sources[index].mask
    if path in (None, ALPHA):
        return []
    if not config.locate(path).exists():
        raise UsageError(f"data.sources.{index}.mask should be `alpha` or a folder, but there is no {path}.")
    files = list_partners(config, index, path, find)
    return _among_images(files, images, index) if is_own_folder(config, index, path) else files


def _among_images(files: list[Container], used: list[Container], index: int) -> list[Container]:
    """The masks in the source's own folder, which are told from its images by their names."""
    masks = {file: name for file in files if (name := masked_by(stem_of(file)[1]))}
    if not masks:
        raise UsageError(
            f"data.sources.{index}.mask is the source's own folder, but nothing there is named like a mask: "
            "for a.jpg, a-masklabel.png, a_mask.png or masks/a.png. Add masks, or unset it."
        )
    images = {PurePosixPath(name).name for file in files if file not in masks for name in owner_names(stem_of(file)[1])}
    unused = {stem_of(file)[1] for file in files} - {stem_of(file)[1] for file in used}  # such as another split's
    return [file for file, name in masks.items() if PurePosixPath(name).name in images and name not in unused]


class Masks:
    def __init__(self, config: Config, files: list[Container], records: dict[Container, list[Record]]) -> None:
        self._sources, self._records = config.data.sources, records
        masks = set(files)
        images = [(c, record.member) for c in records if masks and c not in masks for record in records[c]]
        self._find = ByStem(files, images, masked_by).find
        self._roots = {(file.root.source, file.root.address) for file in masks}
        if whole := [c.name(member) for c, member in images if self._is_optional(c) and not self._find(c, member)]:
            log.warning("No mask for %s, trained whole: %s.", count(len(whole), "image"), name_some(sorted(whole), 3))

    def of(self, container: Container, record: Record) -> Mask | None:
        """The image's mask, or None if it needs none. Raises ValueError if its mask is missing or unusable."""
        wanted = self._sources[container.root.source].mask
        if wanted in (None, ALPHA):
            return Mask(container, record, is_alpha=True) if wanted and record.transparent else None
        if not (files := self._find(container, record.member)):
            if self._is_optional(container):
                return None
            raise ValueError(f"it has no mask named {stem_of(container, record.member)[1]}")
        (mask,) = self._records[file := files[-1]]
        if mask.problem:
            raise ValueError(f"its mask {file.name()} cannot be used: {mask.problem}")
        if abs(mask.height / mask.width * record.width / record.height - 1) > 0.02:
            raise ValueError(f"its mask {file.name()} has another shape, {mask.width} x {mask.height}")
        if 0 < mask.seconds < record.seconds - _TOLERANCE_SECONDS:
            raise ValueError(f"its mask {file.name()} is shorter, {mask.seconds:.1f} s")
        return Mask(file, mask, is_alpha=False)

    def _is_optional(self, container: Container) -> bool:
        """Whether the masks lie beside the images, where OneTrainer keeps them only for the images that need one."""
        return (container.root.source, container.root.address) in self._roots
