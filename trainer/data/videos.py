"""Video files, through PyAV: measuring one, streaming its frames, and writing a clip as MP4."""

import io
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from types import ModuleType
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from trainer.base import activity
from trainer.base.optional_imports import import_extra
from trainer.data.images import BadImage, ImageFacts, check_sides, to_srgb, why_unidentified

MAX_VIDEO_BYTES = 16 << 30
MAX_HOURS = 4
MAX_FRAME_PIXELS = 8192**2

# A playlist or a concat script that is named like a video would have FFmpeg open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mp3,aac,wav", "protocol_whitelist": "none"}
_MISSING_SECONDS = 0.15  # by which an intact file may end before its header says
_SEEK_MARGINS = (0, 10)  # seconds; a format without an index may seek too far
_LIBVPX = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_THREADS = 4  # for each file, and each holds frames of its own

# The code points of ITU-T H.273.
_BT709 = 1
_UNSPECIFIED = 2
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_LIMITED_RANGE = 1  # FFmpeg's own number

Timeline = Generator[tuple[float, Callable[[], Image.Image]], None, None]
"""For each frame, the time in seconds at which it leaves the screen, and a function that converts it to RGB.

Most frames are never converted. The function must be called before the next frame is taken.
"""


class _Orientation(NamedTuple):
    """The steps, in this order, that turn a stored frame upright."""

    transpose: bool = False
    flip_left_right: bool = False
    flip_top_bottom: bool = False


def import_av() -> ModuleType:
    return import_extra("av", "video", "Reading or writing video")


def check_file_size(size: int) -> None:
    if size > MAX_VIDEO_BYTES:
        raise BadImage(f"the file is over the limit of {MAX_VIDEO_BYTES >> 30} GiB; cut it into scenes")


def check_frame_size(height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise BadImage(f"its frames have more than the limit of {MAX_FRAME_PIXELS:,} pixels")


def check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise BadImage(f"it is longer than the limit of {MAX_HOURS} hours; cut it into scenes")


def measure(file: IO[bytes]) -> ImageFacts:
    """The video's size as a player shows it, and its length. Only the first frame is decoded."""
    with _opened(file) as (container, stream):
        check_length(_header_seconds(container))
        first = _first_frame(container, stream)
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        height = round(first.height * max(1 / pixel_aspect, 1))
        width = round(first.width * max(pixel_aspect, 1))
        if _orientation(first).transpose:
            height, width = width, height
        check_sides(height, width)
    with _opened(file) as (container, stream):
        seconds = _length(container, stream, _time(first))
    check_length(seconds)
    seconds = max(seconds, 1e-3)  # 0 would mean a still
    return ImageFacts(height, width, _has_alpha(first), seconds, is_hdr=first.color_trc in _HDR_TRANSFERS)


def timeline(file: IO[bytes], start: float, background: str) -> Timeline:
    """The video's frames, from the last keyframe that is no later than `start` seconds."""
    with _opened(file) as (container, stream):
        first = _first_frame(container, stream)
    convert = partial(_to_image, orientation=_orientation(first), background=background)
    frames = _frames_from(file, _time(first) + start) if start > 0 else _all_frames(file)

    # A frame leaves the screen when the next one comes. The last stays for as long as any other has.
    shown = next(frames)
    longest = 0.0
    for following in frames:
        longest = max(longest, _duration(shown), _time(following) - _time(shown))
        yield _time(following) - _time(first), partial(convert, shown)
        shown = following
    yield _time(shown) + max(longest, _duration(shown)) - _time(first), partial(convert, shown)


def pictures(file: IO[bytes]) -> Iterator[Image.Image]:
    """Every frame of a video, upright and in RGB, without regard to its timing."""
    return (convert() for _, convert in timeline(file, 0, "white"))


def encode_mp4(frames: Sequence[Image.Image], fps: float, metadata: Mapping[str, str] = {}) -> bytes:
    """The frames as an MP4 file that browsers play. It is H.264 in 4:2:0, so their sides must be even."""
    av = import_av()
    file = io.BytesIO()
    with av.open(file, "w", "mp4", container_options={"movflags": "use_metadata_tags"}) as container:
        container.metadata.update(metadata)
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709  # or players would guess by the size
        codec.color_range = _LIMITED_RANGE
        codec.thread_count = 1  # x264's output varies with its threads
        for picture in frames:
            frame = av.VideoFrame.from_image(picture)
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    """PyAV's container and its video stream. A failure to decode inside the block raises BadImage with the reason."""
    av = import_av()
    container = None
    file.seek(0)
    try:
        with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            if not streams:
                raise BadImage("it has only audio" if container.streams.audio else "it has no video")
            stream = streams[0]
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
    frame = next(_decode(container, stream), None)
    if frame is None:
        raise BadImage("it is damaged or cut short: no frame decodes")
    return frame


def _all_frames(file: IO[bytes]) -> Iterator[Any]:
    with _opened(file) as (container, stream):
        yield from _decode(container, stream)


def _frames_from(file: IO[bytes], time: float) -> Iterator[Any]:
    """The frames from one that is no later than `time`. If seeking finds none, they are those of the whole video."""
    for margin in _SEEK_MARGINS:
        with _opened(file) as (container, stream):
            container.seek(max(int((time - margin) / stream.time_base), 0), stream=stream)
            frames = _decode(container, stream)
            first = next(frames, None)
            if first and _time(first) <= time:
                yield first
                yield from frames
                return
    yield from _all_frames(file)


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    frames = _decode_with_alpha(container, stream) if _has_webm_alpha(stream) else container.decode(stream)
    stamp = 0
    for frame in frames:
        if container.format.name == "avi":  # it stores no times, and FFmpeg's guesses are out of order with B-frames
            stamp = frame.dts if frame.dts is not None else stamp + (frame.duration or 1)
            frame.pts = stamp
        if frame.is_corrupt:
            raise BadImage(f"it is damaged at {_time(frame):.1f} s")
        activity.current().advance(0)
        yield frame


def _has_webm_alpha(stream: Any) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in _LIBVPX


def _decode_with_alpha(container: Any, stream: Any) -> Iterator[Any]:
    """Decode VP8 or VP9 with libvpx, since FFmpeg's own decoders drop the alpha channel."""
    decoder = import_av().CodecContext.create(_LIBVPX[stream.codec_context.name], "r")
    for packet in container.demux(stream):
        for frame in decoder.decode(packet):
            frame.time_base = stream.time_base
            yield frame


def _length(container: Any, stream: Any, start: float) -> float:
    """The seconds from `start` to the video's end, by its packets, since many headers have no length or a wrong one.

    Raises BadImage if the file ends well before its header says, which is how a Matroska file shows that it is cut.
    """
    usual_duration = 1 / float(stream.guessed_rate or 25)
    last_frame_time = 0.0
    last_duration = usual_duration
    end_of_any_stream = 0.0
    for packet in container.demux():
        has_time = packet.pts is not None or packet.dts is not None
        if has_time and not packet.is_discard:
            end_of_any_stream = max(end_of_any_stream, _time(packet) + _duration(packet))
            if packet.stream is stream:
                last_frame_time = max(last_frame_time, _time(packet))
                # MP4's durations stay in the order of display when its frames do not.
                last_duration = _duration(packet) or usual_duration
        activity.current().advance(0)
    end = last_frame_time + last_duration

    # AVI counts its frames, and FFmpeg shortens its duration to suit the file's size.
    avi_seconds = stream.frames * float(stream.time_base) if container.format.name == "avi" else 0
    promised = avi_seconds or _header_seconds(container)
    if max(end, end_of_any_stream) < promised - max(_MISSING_SECONDS, 2 * usual_duration):
        raise BadImage(f"it is cut short: it ends at {end_of_any_stream:.1f} s of {promised:.1f} s")
    return avi_seconds or end - start


def _header_seconds(container: Any) -> float:
    return (container.duration or 0) / 1e6


def _time(frame_or_packet: Any) -> float:
    stamp = frame_or_packet.dts if frame_or_packet.pts is None else frame_or_packet.pts
    return float((stamp or 0) * frame_or_packet.time_base)


def _duration(frame_or_packet: Any) -> float:
    return float((frame_or_packet.duration or 0) * frame_or_packet.time_base)


def _has_alpha(frame: Any) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _orientation(frame: Any) -> _Orientation:
    """How to turn the frame upright, by its display matrix. PyAV's `frame.rotation` would hide a mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()  # x' = ax + cy, y' = bx + dy
    if abs(b) > abs(a):
        return _Orientation(transpose=True, flip_left_right=c < 0, flip_top_bottom=b < 0)
    return _Orientation(flip_left_right=a < 0, flip_top_bottom=d < 0)


def _to_image(frame: Any, orientation: _Orientation, background: str) -> Image.Image:
    options: dict[str, object] = {}
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = "ITU709"  # as players assume of HD; FFmpeg would take BT.601
    if frame.color_trc in _HDR_TRANSFERS:
        options |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
    try:
        pixels = frame.to_ndarray(format="rgba" if _has_alpha(frame) else "rgb24", **options)
    except import_av().FFmpegError as error:
        raise BadImage(f"its colours cannot be converted: {error.strerror}") from None
    picture = Image.fromarray(pixels)
    if orientation.transpose:
        picture = picture.transpose(Image.Transpose.TRANSPOSE)
    if orientation.flip_left_right:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if orientation.flip_top_bottom:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return to_srgb(picture, background)
