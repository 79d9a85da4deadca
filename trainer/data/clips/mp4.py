"""Writing a clip as an MP4 file that browsers play."""

import io
from collections.abc import Mapping, Sequence
from fractions import Fraction

from PIL import Image

from trainer.data.clips.videos import import_av

_BT709, _LIMITED_RANGE = 1, 1


def encode_mp4(frames: Sequence[Image.Image], fps: float, metadata: Mapping[str, str] = {}) -> bytes:
    """H.264 in 4:2:0, which takes only even sides. It is tagged as BT.709, or players would guess by its size."""
    av, file = import_av(), io.BytesIO()
    with av.open(file, "w", "mp4", container_options={"movflags": "use_metadata_tags"}) as container:
        container.metadata.update(metadata)
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.thread_count = _LIMITED_RANGE, 1  # x264's output varies with its threads
        for picture in frames:
            frame = av.VideoFrame.from_image(picture)
            container.mux(
                stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"))
            )
        container.mux(stream.encode())
    return file.getvalue()
