"""Pairing each image with its mask and its references. Those files are listed and scanned just as the images are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.cache.crops import ScannedImage
from trainer.cache.index import Record
from trainer.cache.scanning import Records
from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.images import IMAGE_EXTENSIONS
from trainer.data.sources import Container, FindFiles, Listing, Note, list_source
from trainer.data.sources.base import SourceRoot, extension, without_extension
from trainer.data.sources.name_matching import is_reference, pair_stems, reference_words, target_stem
from trainer.data.sources.non_training_images import image_of_control, image_of_mask
from trainer.data.sources.paths import folders_inside, split_pattern, splits_named
from trainer.families import Family
from trainer.families.loading.repository import is_single_file
from trainer.storage import without_secrets

ALPHA = "alpha"
"""The value of a source's `mask` that makes each image's transparency its mask."""

_ASPECT_TOLERANCE = 0.02
_LENGTH_TOLERANCE_SECONDS = 0.05

_FindReferences = Callable[[Container, Record], list[ScannedImage]]


# Listing


def mask_folder(source: SourceConfig) -> str | None:
    return None if source.mask == ALPHA else source.mask


def reference_paths(source: SourceConfig) -> list[str]:
    """The entries of a source's `references` that are folders or files. The others are columns or endings of names."""
    columns_and_endings = reference_words(source)
    return [entry for entry in source.references if entry not in columns_and_endings]


def list_masks(config: Config, index: int, images: list[Container], find: FindFiles) -> Listing:
    """The mask files of the source `index`, whose own listing has given `images`."""
    path = mask_folder(config.data.sources[index])
    if path is None:
        return Listing()
    if not config.locate(path).exists():
        raise UsageError(f"data.sources.{index}.mask should be `alpha` or a folder, but there is no {path}.")
    listing = _list_folder(config, index, path, find)
    if _is_source_folder(config, index, path):
        listing.containers = _masks_among(listing.containers, images, index)
    return listing


def list_references(config: Config, index: int, path: str, find: FindFiles) -> Listing:
    """The files that one of the `reference_paths` of the source `index` stands for."""
    key = f"data.sources.{index}.references"
    if file := image_file(config, path, index):
        return Listing([file])
    if not config.locate(path).exists():
        raise UsageError(f"{key}: there is no {without_secrets(path)}.")
    if _is_source_folder(config, index, path):
        raise UsageError(f"{key} is the source's own folder. For a.jpg and a_before.png, name the ending `before`.")
    return _list_folder(config, index, path, find)


def image_file(
    config: Config, path: str, source: int = 0, extensions: frozenset[str] = IMAGE_EXTENSIONS
) -> Container | None:
    """The image at this path, as a file of that source. None if the path is no image file."""
    location = config.locate(path)
    label = without_secrets(path)
    info = location.info() if extension(label) in extensions else None
    if not info:
        return None
    return Container("image", SourceRoot(source, path, label, location.address), "", info.stamp, info.size)


def _list_folder(config: Config, index: int, path: str, find: FindFiles) -> Listing:
    """Every image in a folder, as a file of the source `index`. If the source lies within it, that is left out."""
    # The folder is listed as if it were the source at that index.
    as_source = SourceConfig(path=path, folder_repeats=False, include_all=True)
    data = config.data.model_copy(update={"sources": [as_source] * (index + 1)})
    listing = list_source(config.model_copy(update={"data": data}), index, find, only_images=True)

    source_folder, _ = split_pattern(config, config.data.sources[index].path)
    excluded = folders_inside(config, config.locate(path), [source_folder])
    files = [file for file in listing.containers if file.kind == "image" and not file.path.startswith(excluded)]
    return Listing(files, has_read_error=listing.has_read_error)


def _is_source_folder(config: Config, index: int, path: str) -> bool:
    source_folder, _ = split_pattern(config, config.data.sources[index].path)
    return config.locate(source_folder).address == config.locate(path).address


def _masks_among(files: list[Container], trained: list[Container], index: int) -> list[Container]:
    """Pick the masks out of a source's own folder by their names, such as `a_mask.png` beside `a.jpg`."""
    image_by_mask = {}
    image_names: set[str] = set()
    for file in files:
        if image := image_of_mask(_stem(file)):
            image_by_mask[file] = image
        else:
            image_names.update(PurePosixPath(name).name for name in pair_stems(_stem(file)))
    if not image_by_mask:
        raise UsageError(
            f"data.sources.{index}.mask is the source's own folder, but nothing there is named like a mask: "
            "for a.jpg, a-masklabel.png, a_mask.png or masks/a.png. Add masks, or unset it."
        )
    untrained = set(map(_stem, files)) - set(map(_stem, trained))  # such as the images of another split
    return [
        mask
        for mask, image in image_by_mask.items()
        if PurePosixPath(image).name in image_names and image not in untrained
    ]


# Matching by name


class _NameMatcher:
    """Finds the mask or reference that is named like an image: `masks/dogs/a.png` or `a_mask.png` for `dogs/a.jpg`."""

    def __init__(
        self, files: Iterable[Container], images: Iterable[ScannedImage], unmark: Callable[[str], str | None]
    ) -> None:
        """`files` are the masks or references. `unmark` turns a name like `a_mask` into `a`, and others into None."""
        self._by_stem = defaultdict[tuple[int, str], list[Container]](list)
        self._by_unmarked_stem = defaultdict[tuple[int, str], list[Container]](list)
        self._by_base_name = defaultdict[tuple[int, str], list[Container]](list)
        for file in files:
            source = file.root.source
            stem = _stem(file)
            unmarked = unmark(stem) or stem
            self._by_stem[source, stem].append(file)
            self._by_unmarked_stem[source, unmarked].append(file)
            self._by_base_name[source, PurePosixPath(unmarked).name].append(file)
        self._images_by_base_name = Counter(
            (container.root.source, _path_in_source(container, record.member).stem) for container, record in images
        )

    def find(self, container: Container, member: str) -> list[Container]:
        """The files whose names fit an image best. If there are several, it is not clear which one is meant."""
        source = container.root.source
        stem = _stem(container, member)
        for name in pair_stems(stem):
            if files := self._by_stem.get((source, name)) or self._by_unmarked_stem.get((source, name)):
                return files

        # Other trainers pair by the base name alone, which is safe where only one image and one file have it.
        base_name = (source, _path_in_source(container, member).stem)
        files = self._by_base_name.get(base_name, [])
        is_unique = len(files) == 1 and self._images_by_base_name[base_name] == 1
        if is_unique and splits_named(files[0].path) <= splits_named(stem):
            return files
        return []


def _path_in_source(container: Container, member: str = "") -> PurePosixPath:
    """An image's path within its shard or its source's folder. For a source that is one image, the file's name."""
    return PurePosixPath(member or container.path or container.root.label.rpartition("/")[2])


def _stem(container: Container, member: str = "") -> str:
    """An image's path in its source without the extension, such as `dogs/a`."""
    return str(_path_in_source(container, member).with_suffix(""))


def _images_in(containers: Iterable[Container], records: Records) -> list[ScannedImage]:
    return [ScannedImage(container, record) for container in containers for record in records[container]]


# Masks


class ScannedMask(NamedTuple):
    container: Container
    record: Record
    is_alpha: bool
    """Whether the mask is the transparency of the image itself, and not the brightness of a file of its own."""


class MaskFinder:
    def __init__(self, config: Config, files: list[Container], records: Records, targets: Records) -> None:
        """`files` are the listed masks of all sources, and `targets` has the images that are trained on."""
        self._sources = config.data.sources
        self._records = records
        masks = set(files)
        images = _images_in((file for file in targets if file not in masks), targets) if masks else []
        self._matcher = _NameMatcher(files, images, image_of_mask)
        self._mask_roots = {(file.root.source, file.root.address) for file in masks}

        self.notes: list[Note] = []
        unmasked = [
            container.name(record.member)
            for container, record in images
            if self._is_optional(container) and not self._matcher.find(container, record.member)
        ]
        if unmasked:
            text = f"No mask for {count(len(unmasked), 'image')}, trained whole: {name_some(sorted(unmasked), 3)}."
            self.notes.append(Note(text, is_warning=True))

    def mask_of(self, container: Container, image: Record) -> ScannedMask | None:
        """An image's mask, or None if it needs none. Raises ValueError if its mask is missing or unusable."""
        setting = self._sources[container.root.source].mask
        if setting is None:
            return None
        if setting == ALPHA:
            return ScannedMask(container, image, is_alpha=True) if image.transparent else None

        files = self._matcher.find(container, image.member)
        if not files:
            if self._is_optional(container):
                return None
            raise ValueError(f"it has no mask named {_stem(container, image.member)}")
        file = files[-1]
        (mask,) = self._records[file]
        if mask.problem:
            raise ValueError(f"its mask {file.name()} cannot be used: {mask.problem}")
        if abs(mask.height / mask.width * image.width / image.height - 1) > _ASPECT_TOLERANCE:
            raise ValueError(f"its mask {file.name()} has another shape, {mask.width} x {mask.height}")
        if 0 < mask.seconds < image.seconds - _LENGTH_TOLERANCE_SECONDS:
            raise ValueError(f"its mask {file.name()} is shorter, {mask.seconds:.1f} s")
        return ScannedMask(file, mask, is_alpha=False)

    def _is_optional(self, container: Container) -> bool:
        """Whether the masks lie beside the images, where OneTrainer keeps them only for the images that need one."""
        return (container.root.source, container.root.address) in self._mask_roots


# References


class ReferenceFinder:
    """Finds an image's references: in a folder, as one file for all, in a column, or by the ending of their names."""

    def __init__(self, config: Config, listing: Listing, records: Records) -> None:
        self._listing = listing
        self._records = records
        self._columns_and_endings = [reference_words(source) for source in config.data.sources]
        self._finders: list[dict[str, _FindReferences]] = []
        for index, source in enumerate(config.data.sources):
            self._finders.append({entry: self._create_finder(index, entry) for entry in source.references})

    def targets_in(self, container: Container) -> list[Record]:
        """The images in a file that are trained on, which are all but the references among them."""
        records = self._records[container]
        endings = self._columns_and_endings[container.root.source]
        if not endings:
            return records
        return [record for record in records if not is_reference(record.member, endings)]

    def references_of(self, container: Container, image: Record) -> tuple[ScannedImage, ...]:
        """An image's references, in the config's order. Raises ValueError if one is missing or unusable."""
        references: list[ScannedImage] = []
        for entry, find in self._finders[container.root.source].items():
            found = find(container, image)
            if not found:
                raise ValueError(f"it has no reference in `{without_secrets(entry)}`")
            references += found
        for reference in references:
            if reference.record.problem:
                raise ValueError(f"its reference {reference.name} cannot be used: {reference.record.problem}")
        return tuple(references)

    def _create_finder(self, index: int, entry: str) -> _FindReferences:
        """The function that finds the references which one entry of `data.sources.<index>.references` names."""
        files = self._listing.references.get((index, entry), [])
        source_files = [file for file in self._listing.containers if file.root.source == index]
        if entry not in self._columns_and_endings[index]:
            return self._path_finder(files, source_files)
        if any((file, entry) in self._listing.named_references for file in source_files):
            return self._column_finder(entry)
        return self._ending_finder(index, entry, files, source_files)

    def _path_finder(self, files: list[Container], source_files: list[Container]) -> _FindReferences:
        is_one_file_for_all = files and not files[0].path
        if is_one_file_for_all:
            return lambda container, image: _images_in(files, self._records)
        matcher = _NameMatcher(files, _images_in(source_files, self._records), image_of_control)

        def find(container: Container, image: Record) -> list[ScannedImage]:
            matches = matcher.find(container, image.member)
            if len(matches) > 1:
                raise ValueError(f"its reference could be any of {name_some([file.name() for file in matches], 3)}")
            return _images_in(matches, self._records)

        return find

    def _column_finder(self, column: str) -> _FindReferences:
        def find(container: Container, image: Record) -> list[ScannedImage]:
            references = []
            for file in self._listing.named_references.get((container, column), ()):
                if isinstance(file, str):
                    raise ValueError(f"its reference {file} is not among the source's files")
                (record,) = self._records[file]
                references.append(ScannedImage(file, record))
            return references

        return find

    def _ending_finder(
        self, index: int, ending: str, files: list[Container], source_files: list[Container]
    ) -> _FindReferences:
        shards_and_tables = [file for file in source_files if file.kind != "image"]
        by_target: dict[tuple[Container | None, str], list[ScannedImage]] = {}
        for reference in _images_in(files + shards_and_tables, self._records):
            scope, name = _scope_and_name(reference.container, reference.record)
            if target := target_stem(name, ending):
                by_target.setdefault((scope, target), []).append(reference)

        if not by_target and not files:
            has_usable_images = any(not image.record.problem for image in _images_in(source_files, self._records))
            if has_usable_images:  # or else the images' own problems are the better message
                raise UsageError(
                    f"data.sources.{index}.references: `{ending}` is no folder, no column of the source, and no "
                    f"ending of its images' names, as in a.{ending}.png. A pattern in `path` has to match those too."
                )

        def find(container: Container, image: Record) -> list[ScannedImage]:
            scope, name = _scope_and_name(container, image)
            for target in pair_stems(without_extension(name) or name):
                if references := by_target.get((scope, target)):
                    return references
            return []

        return find


def _scope_and_name(container: Container, record: Record) -> tuple[Container | None, str]:
    """The shard or table within which an image's name counts, or None for a loose file, and that name."""
    if container.kind == "image":
        return None, container.path
    return container, record.member


def check_references(config: Config, family: Family) -> None:
    """Refuse sources whose `references` do not suit the model, so that no editing model is trained as its base."""
    for index, source in enumerate(config.data.sources):
        key = f"data.sources.{index}.references"
        if not family.reference:
            if source.references:
                raise UsageError(
                    f"{key} is set, but this {family.name} model takes none. To train a ControlNet, set method to "
                    "controlnet. If model.path is the single file of an editing model, name that model in model.base."
                )
            continue

        counts = family.reference.counts
        if not source.references and 0 not in counts:
            message = (
                f"{key} is required: {_model_name(family)} learns from pairs. Name the folder of the images "
                f"that go in, whose files are named like those in {without_secrets(source.path)}:\n"
                f"  --set {key}=/path/to/before"
            )
            if is_single_file(config.model.path):
                message += "\nIf the file only has a misleading name, set model.base to its model."
            raise UsageError(message)
        if len(source.references) > counts[-1]:
            raise UsageError(f"{key} has {len(source.references)}, and {_model_name(family)} takes {counts[-1]}.")


def check_reference_count(references: int, family: Family) -> None:
    """Raise ValueError unless the model takes that many references for one image."""
    counts = family.reference.counts if family.reference else range(1)
    if references in counts:
        return
    accepted = str(counts[0] or "none")
    if len(counts) > 1:
        accepted = f"{counts[0]} to {counts[-1]}"
    raise ValueError(f"it has {count(references, 'reference')}, and {_model_name(family)} takes {accepted}")


def _model_name(family: Family) -> str:
    return "a ControlNet" if family.has_controlnet else f"this {family.name} model"
