"""Finding each image's references: in folders, in a shared file, in columns, or by the endings of their names."""

from collections.abc import Callable, Iterator

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.cache.index import Record
from trainer.cache.plan.partners import ByStem, is_own_folder, list_partners
from trainer.cache.plan.pixels import ScannedImage
from trainer.config import Config
from trainer.data.images import IMAGE_EXTENSIONS
from trainer.data.sources import Container, FindFiles, Listing
from trainer.data.sources.base import Root, extension, without_extension
from trainer.data.sources.endings import bare_entries, is_reference, owner_names, owner_of
from trainer.data.sources.leftovers import controlled_by
from trainer.families import Family
from trainer.families.loading.repository import is_single_file
from trainer.storage import without_secrets

_Find = Callable[[Container, Record], list[ScannedImage]]


def check_references(config: Config, family: Family) -> None:
    """Refuse sources whose `references` do not suit the model, so that no editing model is trained as its base."""
    for index, source in enumerate(config.data.sources):
        key = f"data.sources.{index}.references"
        if source.references and not family.reference:
            raise UsageError(
                f"{key} is set, but this {family.name} model takes none. To train a ControlNet, set method to "
                "controlnet. If model.path is the single file of an editing model, name that model in model.base."
            )
        if family.reference and not source.references and 0 not in family.reference.counts:
            raise UsageError(
                f"{key} is required: {_subject(config, family)} learns from pairs. Name the folder of the images "
                f"that go in, whose files are named like those in {without_secrets(source.path)}:\n"
                f"  --set {key}=/path/to/before"
                + "\nIf the file only has a misleading name, set model.base to its model."
                * is_single_file(config.model.path)
            )
        if family.reference and len(source.references) > (most := family.reference.counts[-1]):
            raise UsageError(f"{key} has {len(source.references)}, and {_subject(config, family)} takes {most}.")


def list_references(config: Config, index: int, listing: Listing, find: FindFiles) -> None:
    """Add the folders and files that the source's `references` names to its listing."""
    source, key = config.data.sources[index], f"data.sources.{index}.references"
    for entry in (entry for entry in source.references if entry not in bare_entries(source)):
        if file := image_file(config, entry, index):
            listing.references[index, entry] = [file]
        elif not config.locate(entry).exists():
            raise UsageError(f"{key}: there is no {without_secrets(entry)}.")
        elif is_own_folder(config, index, entry):
            raise UsageError(f"{key} is the source's own folder. For a.jpg and a_before.png, name the ending `before`.")
        else:
            listing.references[index, entry] = list_partners(config, index, entry, find)


def image_file(
    config: Config, path: str, source: int = 0, extensions: frozenset[str] = IMAGE_EXTENSIONS
) -> Container | None:
    """The image at this path, as a file of that source. None if there is none."""
    location, label = config.locate(path), without_secrets(path)
    if extension(label) not in extensions or not (info := location.info()):
        return None
    return Container("image", Root(source, path, label, location.address), "", info.stamp, info.size)


class References:
    def __init__(self, config: Config, listing: Listing, records: dict[Container, list[Record]]) -> None:
        self._config, self._listing, self._records = config, listing, records
        self._words = list(map(bare_entries, config.data.sources))
        self._finders = [
            {entry: self._finder(index, entry) for entry in source.references}
            for index, source in enumerate(config.data.sources)
        ]

    def targets_in(self, container: Container) -> list[Record]:
        """The container's images, less the references among them."""
        records, words = self._records[container], self._words[container.root.source]
        return [record for record in records if not is_reference(record.member, words)] if words else records

    def of(self, container: Container, record: Record) -> tuple[ScannedImage, ...]:
        """The image's references, in the config's order. Raises ValueError if one is missing or unusable."""
        references: list[ScannedImage] = []
        for entry, find in self._finders[container.root.source].items():
            if not (found := find(container, record)):
                raise ValueError(f"it has no reference in `{without_secrets(entry)}`")
            references += found
        if broken := next((reference for reference in references if reference.record.problem), None):
            raise ValueError(f"its reference {broken.name} cannot be used: {broken.record.problem}")
        return tuple(references)

    def _finder(self, index: int, entry: str) -> _Find:
        files = self._listing.references.get((index, entry), [])
        own = [container for container in self._listing.containers if container.root.source == index]
        if entry not in self._words[index]:
            return self._by_path(files, own)
        if any((container, entry) in self._listing.named_references for container in own):
            return lambda container, _: list(
                map(self._named, self._listing.named_references.get((container, entry), ()))
            )
        by_owner: dict[tuple[Container | None, str], list[ScannedImage]] = {}
        for image in self._images_in([*files, *(container for container in own if container.kind != "image")]):
            scope, name = _place(*image)
            if owner := owner_of(name, entry):
                by_owner.setdefault((scope, owner), []).append(image)
        if not (by_owner or files) and any(not image.record.problem for image in self._images_in(own)):
            raise UsageError(
                f"data.sources.{index}.references: `{entry}` is no folder, no column of the source, "
                f"and no ending of its images' names, as in a.{entry}.png. A pattern in `path` has to match those too."
            )

        def by_ending(container: Container, record: Record) -> list[ScannedImage]:
            scope, name = _place(container, record)
            return next(
                filter(None, (by_owner.get((scope, owner)) for owner in owner_names(without_extension(name) or name))),
                [],
            )

        return by_ending

    def _by_path(self, files: list[Container], own: list[Container]) -> _Find:
        if files and not files[0].path:  # one file for all
            return lambda *_: list(self._images_in(files))
        by_stem = ByStem(
            files, [(image.container, image.record.member) for image in self._images_in(own)], controlled_by
        )

        def find(container: Container, record: Record) -> list[ScannedImage]:
            if len(found := by_stem.find(container, record.member)) > 1:
                raise ValueError(f"its reference could be any of {name_some([file.name() for file in found], 3)}")
            return list(self._images_in(found))

        return find

    def _named(self, file: Container | str) -> ScannedImage:
        if isinstance(file, str):
            raise ValueError(f"its reference {file} is not among the source's files")
        return ScannedImage(file, *self._records[file])

    def _images_in(self, containers: list[Container]) -> Iterator[ScannedImage]:
        return (ScannedImage(container, record) for container in containers for record in self._records[container])


def check_count(references: int, config: Config, family: Family) -> None:
    """Raises ValueError unless the model takes so many references."""
    if references not in (counts := family.reference.counts if family.reference else range(1)):
        wanted = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0] or "none"
        raise ValueError(f"it has {count(references, 'reference')}, and {_subject(config, family)} takes {wanted}")


def _subject(config: Config, family: Family) -> str:
    return "a ControlNet" if config.method == "controlnet" else f"this {family.name} model"


def _place(container: Container, record: Record) -> tuple[Container | None, str]:
    """An image's name, and the shard or table within which it counts."""
    return (None, container.path) if container.kind == "image" else (container, record.member)
