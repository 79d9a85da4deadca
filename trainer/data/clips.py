"""Clips for video models: which ones a file gives, and their frames as a player would show them.

A clip can come from a video, from an animated GIF, WebP, PNG or AVIF, or from a still. Animations are read with Pillow,
because FFmpeg cannot read WebP's and ignores the background colour.
"""

import io
import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import IO

from PIL import Image, ImageSequence

from trainer.base import activity
from trainer.base.text import count
from trainer.config.schema import DataConfig
from trainer.data import images, videos
from trainer.data.buckets import Clip, View
from trainer.data.images import IMAGE_EXTENSIONS, BadImage, ImageFacts

VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "ts", "mts", "m2ts", "mpg", "mpeg", "flv", "wmv", "ogv", "3gp"}
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS

MAX_ANIMATION_FRAMES = 100_000
MAX_ANIMATION_PIXELS = 1 << 31
"""The limit for all frames together. An animation has no keyframes, so reading a clip decodes all that precedes it."""

_TOLERANCE_SECONDS = 0.002
"""How late a frame may be stamped and still count as on time. Matroska rounds times to milliseconds."""
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the frames of TIFF, MPO and HEIF are pages or other views
# Browsers show a frame that asks for 10 ms or less for 100 ms.
_TOO_SHORT_MS = 10
_DEFAULT_MS = 100

Frames = list[Image.Image]


class NotAskedFor(ValueError):
    """The file is sound, but `data.frames` asks only for stills, or only for videos."""


def extensions_read(data: DataConfig) -> frozenset[str]:
    """The extensions of the files that a run trains on: those of images, and for a video model those of videos too."""
    return MEDIA_EXTENSIONS if data.frames else IMAGE_EXTENSIONS


def cut_clips(seconds: float, data: DataConfig) -> list[Clip]:
    """The evenly spaced clips that a video of this length gives. A length of 0 stands for a still.

    Raises NotAskedFor if `data.frames` lists no length for its type, and ValueError if the video is too short.
    """
    if not seconds:
        if 1 not in data.frames:
            raise NotAskedFor("it is a still, and data.frames does not list 1")
        return [Clip()]
    assert data.fps
    lengths = [length for length in data.frames if length > 1]
    if not lengths:
        raise NotAskedFor("it is a video, and data.frames lists only 1")
    available = max(math.ceil((seconds - 2 * _TOLERANCE_SECONDS) * data.fps), 1)
    if available < min(lengths):
        raise ValueError(
            f"it is too short: {seconds:.2f} s are {count(available, 'frame')} at {data.fps:g} a second, "
            f"and data.frames needs {min(lengths)}"
        )
    frames = max(length for length in lengths if length <= available)
    clips = min(available // frames, data.max_clips)
    first_frames = [number * (available - frames) // max(clips - 1, 1) for number in range(clips)]
    return [Clip(first_frame / data.fps, frames, interval=1 / data.fps) for first_frame in first_frames]


def measure(file: IO[bytes]) -> ImageFacts:
    """The height, width and duration in seconds (0 for a still) of a video or image. Raises BadImage if cut short."""
    data = _read_if_image(file)
    if data is None:
        return videos.measure(file)
    if _is_animated(data):
        return _measure_animation(data)
    return images.measure(data)


def render(file: IO[bytes], view: View, background: str) -> Frames:
    """The view's clip: exactly the RGB frames that the VAE gets. A still fills a clip of any length."""
    clip = view.clip or Clip()
    data = _read_if_image(file)
    if data is None:
        return _select_frames(videos.timeline(file, clip.start, background), clip, view)
    if _is_animated(data):
        return _select_frames(_animation_timeline(data, background), clip, view)
    return [images.render(data, view, background)] * clip.frames


def render_mask(file: IO[bytes], view: View, *, is_alpha: bool) -> Frames:
    """Greyscale masks that are aligned with `render`'s frames: the frames' brightness, or their alpha channel."""
    on_black = render(file, view, "black")
    if not is_alpha:
        return [frame.convert("L") for frame in on_black]
    on_white = render(file, view, "white")
    return list(map(images.alpha_of, on_black, on_white))


def _read_if_image(file: IO[bytes]) -> bytes | None:
    """The bytes of an image, or None for a video, which is streamed instead.

    The content decides, since web sites serve MP4s as `.gif`, and a table's cells have no names.
    """
    size = file.seek(0, io.SEEK_END)
    if not size:
        raise BadImage("the file is empty")
    file.seek(0)
    if not images.is_image(file):
        videos.check_file_size(size)
        return None
    images.check_file_size(size)
    return file.read()


def _select_frames(timeline: videos.Timeline, clip: Clip, view: View) -> Frames:
    """The frame that is on screen at each of the clip's times, cropped to the view."""
    times = [clip.start + number * clip.interval + _TOLERANCE_SECONDS for number in range(clip.frames)]
    frames: Frames = []
    with closing(timeline):
        for end, convert in timeline:
            times_shown = sum(time < end for time in times[len(frames) :])
            if times_shown:
                frames += [_cropped(convert(), view)] * times_shown
            if len(frames) == clip.frames:
                return frames
    raise BadImage(f"it is damaged or cut short: no frame decodes at {times[len(frames)]:.1f} s")


def _cropped(picture: Image.Image, view: View) -> Image.Image:
    """The view's part of a frame, whose pixels need not be square."""
    scaled_height, scaled_width = view.scaled_size
    box = (
        picture.width * view.crop_left / scaled_width,
        picture.height * view.crop_top / scaled_height,
        picture.width * (view.crop_left + view.width) / scaled_width,
        picture.height * (view.crop_top + view.height) / scaled_height,
    )
    picture = picture.resize((view.width, view.height), Image.Resampling.LANCZOS, box)
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flipped else picture


def _is_animated(data: bytes) -> bool:
    with images.opened(data) as image:
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def _measure_animation(data: bytes) -> ImageFacts:
    durations = []
    is_transparent = False
    with images.opened(data) as image:
        for frame in _animation_frames(image):
            durations.append(_seconds_shown(frame))
            is_transparent |= frame.has_transparency_data
        seconds = sum(durations)
        videos.check_length(seconds)
        return ImageFacts(image.height, image.width, is_transparent, seconds)


def _animation_timeline(data: bytes, background: str) -> videos.Timeline:
    end = 0.0
    with images.opened(data) as image:
        for frame in _animation_frames(image):
            end += _seconds_shown(frame)
            yield end, partial(images.to_srgb, frame, background)


def _animation_frames(image: Image.Image) -> Iterator[Image.Image]:
    """The frames, each checked against the limits before it is decoded."""
    number_of_frames = getattr(image, "n_frames", 1)
    if number_of_frames > MAX_ANIMATION_FRAMES:
        raise BadImage(f"it has more than the limit of {MAX_ANIMATION_FRAMES:,} frames; convert it to a video")
    for frame in ImageSequence.Iterator(image):  # a later frame of a GIF may enlarge the canvas
        videos.check_frame_size(frame.height, frame.width)
        if number_of_frames * frame.height * frame.width > MAX_ANIMATION_PIXELS:
            raise BadImage(
                f"its {number_of_frames:,} frames have more than the limit of {MAX_ANIMATION_PIXELS:,} pixels "
                "in all; convert it to a video"
            )
        yield frame


def _seconds_shown(frame: Image.Image) -> float:
    frame.load()  # WebP gives a frame's duration only once it is loaded
    activity.current().advance(0)
    milliseconds = frame.info.get("duration", 0)
    return (milliseconds if milliseconds > _TOO_SHORT_MS else _DEFAULT_MS) / 1000
