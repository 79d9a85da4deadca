"""Animated GIF, WebP, PNG and AVIF, through Pillow. FFmpeg cannot read WebP's, and ignores the background."""

from collections.abc import Callable, Generator
from functools import partial

from PIL import Image, ImageSequence

from trainer import activity
from trainer.data.colour import to_srgb
from trainer.data.images import ImageFacts, opened

_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the frames of TIFF, MPO and HEIF are pages or other views
_SHORTEST_MS, _DEFAULT_MS = 10, 100  # browsers show a frame for the second if it asks for no more than the first


def is_animated(data: bytes) -> bool:
    with opened(data) as image:
        return image.format in _FORMATS and getattr(image, "is_animated", False)


def measure(data: bytes) -> ImageFacts:
    with opened(data) as image:
        frames = [(_seconds_shown(frame), frame.has_transparency_data) for frame in ImageSequence.Iterator(image)]
        seconds, transparent = zip(*frames, strict=True)
        return ImageFacts(image.height, image.width, any(transparent), sum(seconds))


def timeline(data: bytes, background: str) -> Generator[tuple[float, Callable[[], Image.Image]], None, None]:
    end = 0.0
    with opened(data) as image:
        for frame in ImageSequence.Iterator(image):
            end += _seconds_shown(frame)
            yield end, partial(to_srgb, frame, background)


def _seconds_shown(frame: Image.Image) -> float:
    frame.load()  # WebP tells a frame's duration only then
    activity.current().advance(0)
    milliseconds = frame.info.get("duration", 0)
    return (milliseconds if milliseconds > _SHORTEST_MS else _DEFAULT_MS) / 1000
