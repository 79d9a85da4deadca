"""The pixels of planned images, read and decoded on threads ahead of their use."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import IO, Literal, NamedTuple

from PIL import Image, ImageColor

from trainer.base import activity
from trainer.base.concurrency import map_ahead, usable_cores
from trainer.base.digests import digest_bytes, digest_stream
from trainer.cache.index import Record
from trainer.config import Config
from trainer.data import clips
from trainer.data.buckets import View
from trainer.data.clips import Frames
from trainer.data.images import render, render_mask
from trainer.data.references import ReferenceView
from trainer.data.sources import Container, ImagePart, read_parts
from trainer.data.sources.hub import is_hub_id
from trainer.storage import DiskError, is_url
from trainer.storage.streams import ProgressReader

_MAX_THREADS = 16
_MAX_VIDEO_THREADS = 4  # each holds a whole clip, and has a decoder with threads of its own
_BLOCK_BYTES = 1 << 20
_CHANGED = "it changed while it was being read"


class ScannedImage(NamedTuple):
    container: Container
    record: Record

    @property
    def name(self) -> str:
        return self.container.name(self.record.member)


class Crop(NamedTuple):
    """One view of a source's image, mask or reference."""

    container: Container
    member: str
    digest: str
    view: View | ReferenceView
    use: Literal["pixels", "reference", "alpha mask", "grey mask"] = "pixels"
    background: str | None = None
    """The colour behind transparent pixels. None for an opaque image, which it cannot affect."""

    @classmethod
    def of(cls, file: ScannedImage, view: View | ReferenceView, config: Config) -> "Crop":
        """The pixels of an image, or with a `ReferenceView` those of a reference."""
        background = config.data.background if file.record.transparent else None
        use: Literal["pixels", "reference"] = "pixels" if isinstance(view, View) else "reference"
        return cls(file.container, file.record.member, file.record.digest, view, use, background)

    @property
    def content(self) -> tuple[object, ...]:
        """Everything that determines the crop's pixels, for cache keys."""
        view = (*self.view.geometry, *(self.view.clip or ())) if isinstance(self.view, View) else self.view
        if self.is_mask:
            return self.digest, view, self.use == "alpha mask"
        return self.digest, view, self.background and ImageColor.getrgb(self.background)[:3]

    @property
    def is_mask(self) -> bool:
        return self.use.endswith("mask")


Picture = Image.Image | Frames
Rendered = Picture | OSError | ValueError
"""A decoded crop, or its error. A ValueError is permanent. After an OSError, another try may succeed."""


def first_frame(picture: Picture) -> Image.Image:
    return picture[0] if isinstance(picture, list) else picture


def digest_file(file: IO[bytes]) -> str:
    file.seek(0)
    return digest_stream(iter(partial(ProgressReader(file).read, _BLOCK_BYTES), b""))


def reading_threads(config: Config, ranks_on_host: int) -> int:
    threads = min(max(usable_cores() // ranks_on_host, 2), _MAX_THREADS)
    is_remote = any(is_url(source.path) or is_hub_id(source.path) for source in config.data.sources)
    threads = _MAX_THREADS if is_remote else threads  # these mostly wait
    return min(threads, _MAX_VIDEO_THREADS) if config.data.frames else threads


def render_all(crops: list[Crop], config: Config, *, threads: int, ahead: int) -> Iterator[tuple[Crop, Rendered]]:
    """Decode the crops. Those of one container should be adjacent, so that it is read once."""
    return map_ahead(_render, _with_parts(_shard_by_shard(crops), config), threads=threads, ahead=ahead)


def _shard_by_shard(crops: list[Crop]) -> Iterator[Crop]:
    """Masks and references in files of their own would come between a shard's images, so they wait for its end."""
    shard, waiting = None, list[Crop]()
    for crop in crops:
        if crop.container.kind == "image":
            waiting.append(crop)
            continue
        if crop.container != shard:
            yield from waiting
            shard, waiting = crop.container, []
        yield crop
    yield from waiting


def _with_parts(crops: Iterable[Crop], config: Config) -> Iterator[tuple[Crop, ImagePart | None]]:
    for container, group in groupby(crops, key=lambda crop: crop.container):
        waiting: dict[str, list[Crop]] = {}
        for crop in group:
            waiting.setdefault(crop.member, []).append(crop)
        for part in read_parts(container, config, only=set(waiting)):
            activity.current().advance(0)
            if isinstance(part, ImagePart):
                yield from ((crop, part) for crop in waiting.pop(part.member, []))
            if not waiting:
                break
        yield from ((crop, None) for unfound in waiting.values() for crop in unfound)


def _render(item: tuple[Crop, ImagePart | None]) -> tuple[Crop, Rendered]:
    crop, part = item
    try:
        if part and isinstance(crop.view, View) and crop.view.clip:
            return crop, _render_clip(crop, crop.view, part)
        data = part.read() if part else b""
        if digest_bytes(data) != crop.digest:  # else new pixels would be stored under the old key
            raise OSError(_CHANGED)
        if crop.is_mask:
            return crop, render_mask(data, crop.view, is_alpha=crop.use == "alpha mask")
        return crop, render(data, crop.view, crop.background or "white")
    except DiskError as error:
        return crop, OSError(f"it cannot be read: {error.reason}")
    except (OSError, ValueError) as error:
        return crop, error


def _render_clip(crop: Crop, view: View, part: ImagePart) -> Frames:
    with part.open() as file:
        try:
            if crop.is_mask:
                return clips.render_mask(file, view, is_alpha=crop.use == "alpha mask")
            return clips.render(file, view, crop.background or "white")
        finally:
            # The stamp spares hashing a long video again for each of its clips.
            info = part.file.info() if part.file and part.is_covered else None
            has_stamp = info and f"{crop.container.stamp} ".startswith(f"{info.stamp} ")
            if not has_stamp and digest_file(file) != crop.digest:
                raise OSError(_CHANGED)
