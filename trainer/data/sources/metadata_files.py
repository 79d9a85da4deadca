"""Finding the metadata files of a folder of images, and matching their rows to the images."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.base.results import Skipped
from trainer.base.text import NotText, count, decode_leniently, name_some
from trainer.config import Config
from trainer.data.captions import CaptionReader, check_caption_size, encoding_advice
from trainer.data.clips import extensions_read
from trainer.data.sources.base import CAPTION_COLUMNS, Found, extension, without_extension
from trainer.data.sources.expansion import ExpansionLimit
from trainer.data.sources.metadata import METADATA_EXTENSIONS, TEXT_COPIES, Entry, is_metadata, parse_metadata
from trainer.data.sources.sidecars import Names
from trainer.data.sources.splits import outside_split
from trainer.data.sources.zips import read_file
from trainer.data.transcript import TranscribedLogger, mark_unrepeatable
from trainer.storage import DiskError, FileInfo, Location, without_secrets

log = TranscribedLogger(__name__)

MAX_METADATA_BYTES = 4 << 30
_EXTENSIONS = (*METADATA_EXTENSIONS, "parquet")
_MAX_CANDIDATES = 1000
_HEAD_BYTES = 64 << 10
_BYTES_FOR_AN_IMAGE = 16 << 10  # a million equal captions compress to almost nothing, and are still a real data set
# kohya's and SimpleTuner's caches, and the index of a preview, name images too.
_NOT_METADATA = re.compile(r"(^|/)(metadata_cache\.json$|aspect_ratio_bucket_)|/samples\.jsonl$")


@dataclass
class Described:
    """What metadata files say about the images, by the images' paths."""

    captions: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    companions: set[str] = field(default_factory=set)
    """The images that are named only in a row's other columns, such as `conditioning_image`."""
    references: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The references' paths, or their names if there is no such file, by the image and the entry of `references`."""
    held_out: set[str] = field(default_factory=set)
    """The images that only the file of another split lists."""
    absent: list[Skipped] = field(default_factory=list)
    unused_pairs: list[Skipped] = field(default_factory=list)
    """The rows that give other references to an image that an earlier row has paired."""
    files: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)
    """A sentence on each file that seems to hold the captions that images lack, but cannot be used."""


class _File(NamedTuple):
    path: str
    label: str
    rows: list[tuple[Entry, str | None]]
    """Each entry, with the image that it names."""
    companions: dict[str, str]
    """The image of each name in the other columns."""

    @property
    def images(self) -> set[str]:
        return {image for _, image in self.rows if image}


class MetadataFiles:
    def __init__(self, found: Found, config: Config) -> None:
        self._found, self._config, self._index = found, config, found.root.source
        self._source, self._key = config.data.sources[self._index], f"data.sources.{self._index}"
        self._extensions = extensions_read(config.data)
        self._images = [file.path for file in found.files if extension(file.path) in self._extensions]
        self._reader = CaptionReader.of(config, self._index)

    @cached_property
    def _names(self) -> Names:
        return Names(self._images)

    def describe(self, images: list[str], with_sidecar: Collection[str]) -> Described:
        """Read the source's `metadata`, or else the files of that name, or else any file that lists the images."""
        if self._source.metadata:
            return self._merge([self._read_chosen(self._source.metadata)], set(images))
        files = [file for file in self._found.files if extension(file.path) in _EXTENSIONS]
        if not files:
            return Described()
        elsewhere = _folders_of(self._images) - _folders_of(images)  # which hold only other splits
        files = [file for file in files if posixpath.dirname(file.path) not in elsewhere]
        if named := [file for file in files if is_metadata(file.path)]:
            return self._merge([self._read_named(file) for file in named], set(images))

        # A file that was merely found may hold credits or checksums, so the source's `caption` outranks it.
        wanted = set(images).difference(with_sidecar) if self._source.caption is None else set()
        unusable: list[str] = []
        listings = list(self._discover(files, unusable))
        others = outside_split([file.path for file in listings], self._source)
        used = [file for file in listings if file.path not in others]
        self._refuse_rivals(used, wanted)
        described = self._merge(used, wanted)
        listed = {image for file in used for image in file.images}
        unused = [file for file in listings if file.path in others]
        described.held_out = {image for file in unused for image in (*file.images, *file.companions.values())} - listed
        described.held_out -= described.companions
        if described.captions:
            log.info("Taking captions from %s.", name_some([file.label for file in used]))
        # These are no skips, since a file that was merely found may be older than the choice of images.
        if wanted and (absent := [item.source for item in described.absent]):
            log.warning("No such image for %s of metadata: %s.", count(len(absent), "row"), name_some(absent, 3))
        described.absent, described.files = [], described.files if wanted else []
        described.unusable = unusable if wanted.difference(described.captions) else []
        return described

    def _read_chosen(self, path: str) -> _File:
        location = self._config.locate(path)
        inside = location.address.removeprefix(f"{self._found.location.address}/")
        if inside in self._found.archives:
            return self._read_named(next(file for file in self._found.files if file.path == inside))
        if (info := location.info()) is None or extension(info.path) not in _EXTENSIONS:
            raise UsageError(
                f"{self._key}.metadata should be a JSON, JSONL, CSV or Parquet file: {without_secrets(path)}."
            )
        return self._read_named(info._replace(path=info.path if inside == location.address else inside), location)

    def _read_named(self, file: FileInfo, at: Location | None = None) -> _File:
        label = str(at) if at else self._found.name(file.path)
        try:
            parsed = self._parse(file, label, at)
        except (OSError, ValueError) as error:
            raise UsageError(self._describe_failure(label, error)) from None
        if mismatch := self._mismatch(parsed):
            raise UsageError(mismatch)
        return parsed

    def _describe_failure(self, label: str, error: Exception) -> str:
        failure = f"Cannot read {label}: {error.reason if isinstance(error, DiskError) else error}."
        return f"{failure} {encoding_advice(self._index)}" if isinstance(error, NotText) else failure

    def _mismatch(self, file: _File) -> str | None:
        if not file.rows or file.images or self._found.is_selection:
            return None
        return (
            f"{file.label} names no image that exists. It has {name_some([entry.name for entry, _ in file.rows], 3)}, "
            f"which should be relative to its own folder. The images are {name_some(self._images, 3)}."
        )

    def _discover(self, files: list[FileInfo], unusable: list[str]) -> Iterator[_File]:
        """The files that list images. Those that seem to, but cannot be used, are described in `unusable`."""
        stems = {*self._images, *map(without_extension, self._images)}  # a.json is about a.jpg alone
        candidates = [
            file
            for file in files
            if extension(file.path) in METADATA_EXTENSIONS
            and file.path.removesuffix(".json") not in stems
            and not _NOT_METADATA.search(file.path)
        ]
        if len(candidates) > _MAX_CANDIDATES:
            unusable.append(f"{self._found.root.label} has too many JSON and CSV files to search for captions.")
            return
        bases = {posixpath.basename(stem).lower() for stem in stems} if candidates else set()
        for file in candidates:
            label, seems_to_list = self._found.name(file.path), True
            try:  # a look at its start spares parsing a large file about something else
                head = decode_leniently(self._read(file.path, _HEAD_BYTES), self._source.encoding).lower()
                names = bases.intersection(map(str.strip, re.split(r'[",;|\t\r\n/\\]', head)))
                has_captions = any(column in head for column in CAPTION_COLUMNS)
                seems_to_list = any(has_captions or extension(name) in self._extensions for name in names)
                if not (names or has_captions):
                    continue
                if (parsed := self._parse(file, label)).images:
                    yield parsed
                elif any(_texts(entry) for entry, _ in parsed.rows) and (mismatch := self._mismatch(parsed)):
                    unusable.append(mismatch)
            except (OSError, ValueError, DiskError) as error:
                if not isinstance(error, ValueError):
                    mark_unrepeatable()
                if seems_to_list or isinstance(error, NotText):  # whose names may have been misread above
                    unusable.append(self._describe_failure(label, error))

    def _refuse_rivals(self, files: list[_File], wanted: set[str]) -> None:
        first: dict[str, tuple[_File, Entry]] = {}
        for file in files:
            for entry, image in file.rows:
                if image in wanted and any(cell for cell, _ in entry.captions):
                    rival, its_entry = first.setdefault(image, (file, entry))
                    if rival is not file and not self._reader.several and _texts(its_entry) != _texts(entry):
                        raise UsageError(
                            f"{rival.label} and {file.label} give {image} different captions. Choose one:\n"
                            f"  --set {self._key}.metadata={file.label}"
                        )

    def _read(self, path: str, most: int | None = None) -> bytes:
        return read_file(self._found.location, path, self._found.archives.get(path), most)

    def _parse(self, file: FileInfo, label: str, at: Location | None = None) -> _File:
        if file.size > MAX_METADATA_BYTES:
            raise ValueError(f"it is over the limit of {MAX_METADATA_BYTES >> 30} GiB")
        stored = self._found.archives.get(file.path, file)
        limit = ExpansionLimit.of_file(stored.size, len(self._images) * _BYTES_FOR_AN_IMAGE)
        limit.check(file.size * TEXT_COPIES)
        data = at.read() if at else self._read(file.path)
        for_video = bool(self._config.data.frames)
        entries = parse_metadata(data, extension(file.path), self._source, limit, for_video=for_video)
        images = self._match({entry.name for entry in entries}, file.path)
        companions = self._match({name for entry in entries for name in entry.companions}, file.path)
        return _File(file.path, label, [(entry, images.get(entry.name)) for entry in entries], companions)

    def _match(self, names: set[str], file: str) -> dict[str, str]:
        """The image of each name in the file. If none is relative to it, their ends are compared."""
        folder = posixpath.dirname(file)
        for start in (folder, without_extension(file)):  # train.csv may name the images in train/
            exact = {name: image for name in names if (image := self._relative_to(start, name))}
            if exact or not names:
                return exact
        below = [image for image in self._images if image.startswith(f"{folder}/")]
        endings = _Endings(below or ([] if self._found.is_selection and folder else self._images))
        return {name: image for name in names if (image := endings.find(name))}

    def _relative_to(self, folder: str, name: str) -> str | None:
        for spelling in (name, name.strip().replace("\\", "/")):
            path = posixpath.normpath(posixpath.join(folder, spelling)).removeprefix(f"{self._found.location.address}/")
            if image := self._names.find(path):
                return image
        return None

    def _merge(self, files: list[_File], wanted: set[str]) -> Described:
        described = Described(files=[file.path for file in files])
        repeated = []
        captions = described.captions
        for file in files:
            for entry, image in file.rows:
                if image is None and not self._found.is_selection:
                    name = self._found.name(posixpath.join(posixpath.dirname(file.path), entry.name))
                    described.absent.append(Skipped(name, f"{file.path} names it, but there is no such image"))
                if image and not _note_references(described, image, entry, file):
                    reason = "it is the target of an earlier row too; give each pair a target file of its own"
                    described.unused_pairs.append(Skipped(f"{self._found.name(image)} in {file.path}", reason))
                    continue
                if image is None or image not in wanted or not (caption := self._caption(entry, image, described)):
                    continue
                if self._reader.several:
                    captions[image] = caption
                elif captions.setdefault(image, caption) != caption:
                    repeated.append(image)
        if repeated:
            log.warning(
                "The metadata in %s has a second caption for %s, which is not used without `several_captions`: %s.",
                *(self._found.root.label, count(len(repeated), "image"), name_some(repeated, 3)),
            )
        companions = {image for file in files for image in file.companions.values()}
        described.companions = companions.difference(*(file.images for file in files))
        return described

    def _caption(self, entry: Entry, image: str, described: Described) -> str | None:
        """The row's caption. With `several_captions`, it follows those of the image's earlier rows."""
        try:
            caption = ", ".join(filter(None, (self._reader.read(*cell) for cell in entry.captions)))
            if caption and self._reader.several and image in described.captions:
                caption = f"{described.captions[image]}\n{caption}"
            check_caption_size(len(caption))
        except NotText as error:  # a column of bytes
            raise UsageError(self._describe_failure(f"the caption of {self._found.name(image)}", error)) from None
        except ValueError as error:
            described.problems[image] = f"its caption cannot be used: {error}"
            return None
        return caption


class _Endings:
    """Finds images by the ends of their paths, as a file from another machine or without extensions names them."""

    def __init__(self, images: list[str]) -> None:
        self._images: dict[str, str | None] = {}
        for image in images:
            for ending in (*_endings(image), *_endings(without_extension(image))):
                self._images[ending] = None if ending in self._images else image  # None: it is ambiguous

    def find(self, name: str) -> str | None:
        path = posixpath.normpath(name.strip().replace("\\", "/"))
        endings = _endings(path)
        ending = next(filter(self._images.__contains__, endings), None)
        if ending is None or (image := self._images[ending]) is None:
            return None
        # cats/1.png is not dogs/1.png. An absolute path's folders are those of another machine.
        is_whole = ending == endings[0] or ending.count("/") == image.count("/") or re.match(r"/|\w:/", path)
        return image if is_whole else None


def _note_references(described: Described, image: str, entry: Entry, file: _File) -> bool:
    """Returns False if an earlier row has given the image other references."""
    own = {
        (image, column): [file.companions.get(name, name) for name in names]
        for column, names in entry.references.items()
    }
    return all(described.references.setdefault(key, paths) == paths for key, paths in own.items())


def _texts(entry: Entry) -> list[object]:
    return [cell for cell, _ in entry.captions if cell]


def _endings(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folders_of(paths: list[str]) -> set[str]:
    folders = [folder.split("/") for folder in set(map(posixpath.dirname, paths))]
    return {"/".join(parts[:end]) for parts in folders for end in range(len(parts) + 1)}
