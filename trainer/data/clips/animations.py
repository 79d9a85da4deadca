"""Animated GIF, WebP, PNG and AVIF, through Pillow. FFmpeg cannot read WebP's, and ignores the background."""

from collections.abc import Callable, Generator, Iterator
from functools import partial

from PIL import Image, ImageSequence

from trainer.base import activity
from trainer.data.clips.videos import check_frame_size, check_length
from trainer.data.colour import to_srgb
from trainer.data.images import BadImage, ImageFacts, opened

MAX_FRAMES = 100_000
MAX_TOTAL_PIXELS = 1 << 31
"""For all frames together. An animation has no keyframes, so reading any clip of it decodes all that comes before."""

_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the frames of TIFF, MPO and HEIF are pages or other views
_SHORTEST_MS, _DEFAULT_MS = 10, 100  # browsers show a frame for the second if it asks for no more than the first


def is_animated(data: bytes) -> bool:
    with opened(data) as image:
        return image.format in _FORMATS and getattr(image, "is_animated", False)


def measure(data: bytes) -> ImageFacts:
    with opened(data) as image:
        frames = [(_seconds_shown(frame), frame.has_transparency_data) for frame in _frames(image)]
        seconds, transparent = zip(*frames, strict=True)
        check_length(sum(seconds))
        return ImageFacts(image.height, image.width, any(transparent), sum(seconds))


def timeline(data: bytes, background: str) -> Generator[tuple[float, Callable[[], Image.Image]], None, None]:
    end = 0.0
    with opened(data) as image:
        for frame in _frames(image):
            end += _seconds_shown(frame)
            yield end, partial(to_srgb, frame, background)


def _frames(image: Image.Image) -> Iterator[Image.Image]:
    """The frames, each checked against the limits before it is decoded."""
    number_of_frames = getattr(image, "n_frames", 1)
    if number_of_frames > MAX_FRAMES:
        raise BadImage(f"it has more than the limit of {MAX_FRAMES:,} frames; convert it to a video")
    for frame in ImageSequence.Iterator(image):  # a later frame of a GIF may enlarge the canvas
        check_frame_size(frame.height, frame.width)
        if number_of_frames * frame.height * frame.width > MAX_TOTAL_PIXELS:
            raise BadImage(
                f"its {number_of_frames:,} frames have more than the limit of {MAX_TOTAL_PIXELS:,} pixels in all; "
                "convert it to a video"
            )
        yield frame


def _seconds_shown(frame: Image.Image) -> float:
    frame.load()  # WebP tells a frame's duration only then
    activity.current().advance(0)
    milliseconds = frame.info.get("duration", 0)
    return (milliseconds if milliseconds > _SHORTEST_MS else _DEFAULT_MS) / 1000
