"""Video files, streamed through PyAV."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import ModuleType
from typing import IO, Any

import numpy as np
from PIL import Image

from trainer.base import activity
from trainer.base.optional_imports import import_extra
from trainer.data.colour import to_srgb
from trainer.data.images import BadImage, ImageFacts, check_sides, why_unidentified

MAX_VIDEO_BYTES = 16 << 30
MAX_HOURS = 4
MAX_FRAME_PIXELS = 8192**2

# A playlist or a concat script that is named like a video would have FFmpeg open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mp3,aac,wav", "protocol_whitelist": "none"}
_BT709, _UNSPECIFIED, _HDR_TRANSFERS = 1, 2, (16, 18)  # ITU-T H.273's numbers; the last are PQ and HLG
_MISSING_SECONDS = 0.15  # by which an intact file may end before its header says
_LIBVPX = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_THREADS = 4  # for each file, and each holds frames of its own


def import_av() -> ModuleType:
    return import_extra("av", "video", "Reading or writing video")


def check_file_size(size: int) -> None:
    if size > MAX_VIDEO_BYTES:
        raise BadImage(f"the file is over the limit of {MAX_VIDEO_BYTES >> 30} GiB; cut it into scenes")


def check_frame_size(height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise BadImage(f"its frames have more than the limit of {MAX_FRAME_PIXELS:,} pixels")


def measure(file: IO[bytes]) -> ImageFacts:
    """Decodes only the first frame. The length comes from the packets, since many headers have none or a wrong one."""
    with _opened(file) as (container, stream):
        check_length((container.duration or 0) / 1e6)
        first = _first_frame(container, stream)
        aspect = float(stream.sample_aspect_ratio or 1)
        sides = first.height * max(1 / aspect, 1), first.width * max(aspect, 1)
        height, width = map(round, sides[::-1] if _orientation(first)[0] else sides)
        check_sides(height, width)
    with _opened(file) as (container, stream):
        seconds = _length(container, stream, _time(first))
    check_length(seconds)
    return ImageFacts(height, width, _has_alpha(first), max(seconds, 1e-3), first.color_trc in _HDR_TRANSFERS)


def timeline(
    file: IO[bytes], start: float, background: str
) -> Generator[tuple[float, Callable[[], Image.Image]], None, None]:
    """The frames from the keyframe before `start` on."""
    with _opened(file) as (container, stream):
        first = _first_frame(container, stream)
    convert = partial(_to_image, orientation=_orientation(first), background=background)
    frames = _frames_from(file, _time(first) + start, seeks=start > 0)
    shown, longest = next(frames), 0.0
    for frame in frames:
        longest = max(longest, _duration(shown), _time(frame) - _time(shown))
        yield _time(frame) - _time(first), partial(convert, shown)
        shown = frame
    yield _time(shown) + max(longest, _duration(shown)) - _time(first), partial(convert, shown)


def pictures(file: IO[bytes]) -> Iterator[Image.Image]:
    """Every frame as it is stored, to look at."""
    return (convert() for _, convert in timeline(file, 0, "white"))


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    av, container = import_av(), None
    file.seek(0)
    try:
        with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
            cover = av.stream.Disposition.attached_pic
            if not (stream := next((s for s in container.streams.video if not s.disposition & cover), None)):
                raise BadImage("it has only audio" if container.streams.audio else "it has no video")
            if stream.codec_context is None:
                raise BadImage("its codec is not one that PyAV decodes")
            check_frame_size(stream.height, stream.width)
            stream.thread_count = _THREADS
            yield container, stream
    except MemoryError:  # not the file's fault, so the next run tries it again
        raise OSError("there is not enough memory to decode it; scale it down, or free some") from None
    except av.FFmpegError as error:
        if container:
            raise BadImage(f"it is damaged or cut short: {error.strerror}") from None
        file.seek(0)
        otherwise = "it is cut short, or is not a video or an image in a supported format"
        raise why_unidentified(file.read(64), otherwise) from None


def _first_frame(container: Any, stream: Any) -> Any:
    if (frame := next(_decode(container, stream), None)) is None:
        raise BadImage("it is damaged or cut short: no frame decodes")
    return frame


def _frames_from(file: IO[bytes], time: float, *, seeks: bool) -> Iterator[Any]:
    """At least one frame, the first of which is not after `time`. Formats without an index may seek too far."""
    for lead in (0, 10) if seeks else ():
        with _opened(file) as (container, stream):
            container.seek(max(int((time - lead) / stream.time_base), 0), stream=stream)
            if (frame := next(frames := _decode(container, stream), None)) and _time(frame) <= time:
                yield from chain([frame], frames)
                return
    with _opened(file) as (container, stream):
        yield from _decode(container, stream)


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    stamp = 0
    for frame in _decode_with_alpha(container, stream) if _has_webm_alpha(stream) else container.decode(stream):
        if container.format.name == "avi":  # it stores no times, and FFmpeg's guesses are out of order with B-frames
            frame.pts = stamp = stamp + (frame.duration or 1) if frame.dts is None else frame.dts
        if frame.is_corrupt:
            raise BadImage(f"it is damaged at {_time(frame):.1f} s")
        activity.current().advance(0)
        yield frame


def _has_webm_alpha(stream: Any) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in _LIBVPX


def _decode_with_alpha(container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg's own decoders of VP8 and VP9 drop it."""
    decoder = import_av().CodecContext.create(_LIBVPX[stream.codec_context.name], "r")
    for packet in container.demux(stream):
        for frame in decoder.decode(packet):
            frame.time_base = stream.time_base
            yield frame


def _length(container: Any, stream: Any, start: float) -> float:
    """The seconds from `start` to the video's end. A Matroska file that is cut short gives no error, but ends early."""
    latest = end_of_any = 0.0
    usual = last_duration = 1 / float(stream.guessed_rate or 25)
    for packet in container.demux():
        if not packet.is_discard and (packet.pts, packet.dts) != (None, None):
            end_of_any = max(end_of_any, _time(packet) + _duration(packet))
            if packet.stream is stream:  # MP4's durations stay in the order of display when its frames do not
                latest, last_duration = max(latest, _time(packet)), _duration(packet) or usual
        activity.current().advance(0)
    # AVI counts its frames, and FFmpeg shortens its duration to suit the file's size.
    counted = stream.frames * float(stream.time_base) if container.format.name == "avi" else 0
    end, promised = latest + last_duration, counted or (container.duration or 0) / 1e6
    if max(end, end_of_any) < promised - max(_MISSING_SECONDS, 2 * usual):
        raise BadImage(f"it is cut short: it ends at {end_of_any:.1f} s of {promised:.1f} s")
    return counted or end - start


def check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise BadImage(f"it is longer than the limit of {MAX_HOURS} hours; cut it into scenes")


def _time(frame_or_packet: Any) -> float:
    stamp = frame_or_packet.dts if frame_or_packet.pts is None else frame_or_packet.pts
    return float((stamp or 0) * frame_or_packet.time_base)


def _duration(frame_or_packet: Any) -> float:
    return float((frame_or_packet.duration or 0) * frame_or_packet.time_base)


def _has_alpha(frame: Any) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _orientation(frame: Any) -> tuple[bool, bool, bool]:
    """Whether to transpose a frame, and then to reverse its columns and its rows. `frame.rotation` hides mirroring."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()  # x' = ax + cy, y' = bx + dy
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _to_image(frame: Any, orientation: tuple[bool, bool, bool], background: str) -> Image.Image:
    options: dict[str, object] = {}
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = "ITU709"  # as players assume of HD; FFmpeg would take BT.601
    if frame.color_trc in _HDR_TRANSFERS:
        options |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
    try:
        pixels = frame.to_ndarray(format="rgba" if _has_alpha(frame) else "rgb24", **options)
    except import_av().FFmpegError as error:
        raise BadImage(f"its colours cannot be converted: {error.strerror}") from None
    steps = Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
    picture = Image.fromarray(pixels)
    for step, is_needed in zip(steps, orientation, strict=True):
        picture = picture.transpose(step) if is_needed else picture
    return to_srgb(picture, background)
