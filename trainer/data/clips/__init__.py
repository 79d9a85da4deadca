"""Reading videos, animations and stills as clips: the upright frames that a player would show, chosen by time."""

import io
from collections.abc import Callable, Generator
from contextlib import closing
from typing import IO

from PIL import Image

from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.buckets import Clip, View
from trainer.data.clips import animations, videos
from trainer.data.clips.cutting import TOLERANCE_SECONDS
from trainer.data.images import IMAGE_EXTENSIONS, BadImage, ImageFacts

VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "ts", "mts", "m2ts", "mpg", "mpeg", "flv", "wmv", "ogv", "3gp"}
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS

Frames = list[Image.Image]
_Timeline = Generator[tuple[float, Callable[[], Image.Image]], None, None]
"""For each frame, the time at which it leaves the screen, and what converts it to RGB before the next is read."""


def extensions_read(data: DataConfig) -> frozenset[str]:
    return MEDIA_EXTENSIONS if data.frames else IMAGE_EXTENSIONS


def measure(file: IO[bytes]) -> ImageFacts:
    """The size and length. Raises BadImage for a file that is cut short."""
    if (data := _read_if_image(file)) is None:
        return videos.measure(file)
    return animations.measure(data) if animations.is_animated(data) else images.measure(data)


def render(file: IO[bytes], view: View, background: str) -> Frames:
    """Exactly the RGB frames that the VAE gets. A still fills a clip of any length."""
    clip = view.clip or Clip()
    if (data := _read_if_image(file)) is None:
        return _select(videos.timeline(file, clip.start, background), clip, view)
    if animations.is_animated(data):
        return _select(animations.timeline(data, background), clip, view)
    return [images.render(data, view, background)] * clip.frames


def render_mask(file: IO[bytes], view: View, *, is_alpha: bool) -> Frames:
    renderings = [render(file, view, background) for background in ("black", "white")[: 1 + is_alpha]]
    return list(map(images.as_mask, *renderings))


def _read_if_image(file: IO[bytes]) -> bytes | None:
    """By its content, since sites serve MP4s as `.gif`, and a table's cells have no names."""
    if not (size := file.seek(0, io.SEEK_END)):
        raise BadImage("the file is empty")
    file.seek(0)
    if not images.is_image(file):
        videos.check_file_size(size)
        return None
    images.check_file_size(size)
    return file.read()


def _select(timeline: _Timeline, clip: Clip, view: View) -> Frames:
    times = [clip.start + number * clip.interval + TOLERANCE_SECONDS for number in range(clip.frames)]
    frames: Frames = []
    with closing(timeline):
        for end, convert in timeline:
            if shown := sum(time < end for time in times[len(frames) :]):
                frames += [_cropped(convert(), view)] * shown
            if len(frames) == clip.frames:
                return frames
    raise BadImage(f"it is damaged or cut short: no frame decodes at {times[len(frames)]:.1f} s")


def _cropped(picture: Image.Image, view: View) -> Image.Image:
    """The view's part of a frame, whose pixels need not be square."""
    rows, columns = view.scaled_size
    left, right = (picture.width * at / columns for at in (view.crop_left, view.crop_left + view.width))
    top, bottom = (picture.height * at / rows for at in (view.crop_top, view.crop_top + view.height))
    picture = picture.resize((view.width, view.height), Image.Resampling.LANCZOS, (left, top, right, bottom))
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flipped else picture
