"""WebDataset shards, streamed. Members are only ever taken as bytes, and are paired by name in any order."""

import bz2
import gzip
import io
import logging
import lzma
import posixpath
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO, Any

from trainer.config.schema import SourceConfig
from trainer.data.captions import MAX_CAPTION_BYTES, Caption, CaptionReader
from trainer.data.images import MAX_IMAGE_BYTES
from trainer.data.sources.base import CAPTION_COLUMNS, CaptionPart, ImagePart, Part, bad_part, extension, find_column
from trainer.data.sources.endings import bare_entries, is_reference
from trainer.data.sources.sidecars import TEXT_EXTENSIONS, Sidecars
from trainer.extras import import_extra
from trainer.storage.base import is_hidden
from trainer.text import count, decode, name_some, parse_json

log = logging.getLogger(__name__)

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY&SY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_CORRUPTION_ERRORS = (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zlib.error)
_CAPTION_EXTENSIONS = (*TEXT_EXTENSIONS, "json")
_MAX_JSON_BYTES = 64 * MAX_CAPTION_BYTES

_Caption = Caption | ValueError | None


def read_tar(
    file: IO[bytes],
    label: str,
    source: SourceConfig,
    reader: CaptionReader,
    only: Collection[str] | None,
    kinds: Collection[str],
) -> Iterator[Part]:
    """The members with the extensions `kinds` as they come, then their captions. With `only`, just those members."""
    images: list[str] = []
    captions: dict[str, list[_Caption]] = {}

    def is_wanted(name: str) -> bool:
        return name in only if only is not None else extension(name) in {*kinds, *_CAPTION_EXTENSIONS}

    try:
        for name, data in _members(file, is_wanted):
            if extension(name) in kinds:
                images.append(name)
                yield ImagePart(name, partial(bytes, data))
            else:
                captions.setdefault(_as_stored(name), []).append(_caption_or_error(name, data, source, reader))
        if not images:
            yield bad_part("", "it holds no images")
    except _CORRUPTION_ERRORS as error:
        place = f"after {images[-1]}" if images else "at its start"
        yield bad_part("", f"the shard is damaged or cut short {place}: {str(error).partition(' @ ')[0]}")

    extensions = _CAPTION_EXTENSIONS if source.caption_column in (None, "txt") else ("json",)
    sidecars = Sidecars((name for name, found in captions.items() if any(found)), map(_as_stored, images), extensions)
    sharing: dict[str, list[str]] = {}
    words = bare_entries(source)
    for image in (image for image in images if not is_reference(image, words)):
        if its_own := sidecars.of(_as_stored(image), is_paired=bool(source.references)):
            sharing.setdefault(its_own[0], []).append(image)
    for sidecar, its_images in sharing.items():
        for image, caption in zip(its_images, _pair_captions(sidecar, captions[sidecar], its_images), strict=True):
            yield CaptionPart(image, partial(_value_of, caption))
    stems = {_as_stored(image).partition(".")[0] for image in images}
    if orphans := [name for name in captions if extension(name) == "txt" and name.partition(".")[0] not in stems]:
        log.warning("%s has no image for %s. Members that are links are not followed.", label, name_some(orphans, 3))


def name_members(file: IO[bytes], most: int) -> list[str]:
    names: list[str] = []
    with suppress(*_CORRUPTION_ERRORS):
        names.extend(name for name, _ in islice(_members(file, lambda _: True), most))
    return names


def _members(file: IO[bytes], is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    iterate = import_extra("webdataset.tariterators", "webdataset", "Reading tar shards").tar_file_iterator
    stream, seen = _Stream(file), Counter[str]()

    def rename(raw: str) -> str:
        name = posixpath.normpath(raw.encode(errors="replace").decode()).lstrip("/")
        seen[name] += 1
        return name if seen[name] == 1 else f"#{seen[name]}/{name}"  # joined shards repeat their keys

    def select(name: str) -> bool:
        wanted = is_wanted(name) and not any(map(is_hidden, name.split("/")))
        stream.limit_member(name if wanted else None)
        return wanted

    for member in iterate(stream, skip_meta=None, rename_files=rename, select_files=select):
        stream.limit_member(None)
        yield member["fname"], member["data"]
    stream.check_end()


def _as_stored(member: str) -> str:
    return re.sub(r"^#\d+/", "", member)


def _pair_captions(name: str, captions: list[_Caption], images: list[str]) -> list[_Caption]:
    """One caption per image. Repeated names are paired in order, and `a.jpg` and `a.png` may share a caption."""
    if len(captions) == len(images):
        return captions
    if len(captions) == 1 and len(set(map(_as_stored, images))) == len(images):
        return captions * len(images)
    error = ValueError(f"the shard has {name} {count(len(captions), 'time')} for {count(len(images), 'image')}")
    return [error] * len(images)


class _Stream(io.RawIOBase):
    """A tar's decompressed bytes, with two checks that WebDataset's iterator does not make."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.read(16)
        file.seek(0)
        self._file = next((opener(file) for sign, opener in _DECOMPRESSORS.items() if start.startswith(sign)), file)
        self._member: str | None = None
        self._member_bytes = 0
        self._tail = b""

    def limit_member(self, name: str | None) -> None:
        """Limit the size of the member `name`, since the iterator reads a member whole, however large it is."""
        self._member, self._member_bytes = name, 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self._tail = (self._tail + data)[-tarfile.BLOCKSIZE :]
        self._member_bytes += len(data)
        if self._member and self._member_bytes > MAX_IMAGE_BYTES:
            raise tarfile.ReadError(f"{self._member} is over the limit of {MAX_IMAGE_BYTES >> 30} GiB")
        return data

    def check_end(self) -> None:
        """`tarfile` takes a damaged header, or a cut between two members, for the end of the archive."""
        while rest := self.read(1 << 20):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("what follows cannot be read (shards joined with `cat` need `tar -A`)")
        if self._tail.strip(b"\0"):
            raise tarfile.ReadError("its end is missing")


def _caption_or_error(name: str, data: bytes, source: SourceConfig, reader: CaptionReader) -> _Caption:
    try:
        caption = _json_caption(data, source, reader) if extension(name) == "json" else reader.read(data)
    except ValueError as error:
        return ValueError(f"{name}: {error}")
    return caption if caption.text else None


def _json_caption(data: bytes, source: SourceConfig, reader: CaptionReader) -> Caption:
    if len(data) > _MAX_JSON_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_JSON_BYTES >> 20} MiB")
    text, assumed = decode(data, source.encoding)
    value, key = parse_json(text, strict=False), ""
    if isinstance(value, dict):
        key = find_column(value, source.caption_column, CAPTION_COLUMNS) or ""
        value = value[key] if key else None
    return Caption(reader.read(value, key).text, assumed)


def _value_of(caption: _Caption) -> Caption:
    if isinstance(caption, ValueError):
        raise caption
    return caption or Caption(None)
