"""Which clips a video gives."""

import math

from trainer.base.text import count
from trainer.config.schema import DataConfig
from trainer.data.buckets import Clip

TOLERANCE_SECONDS = 0.002
"""How late a frame may be stamped and still count as on time. Matroska rounds times to milliseconds."""


class NotAskedFor(ValueError):
    """The file is sound, but `data.frames` asks only for stills, or only for videos."""


def cut_clips(seconds: float, data: DataConfig) -> list[Clip]:
    """The clips of a video of this length, or for 0 of a still. Raises ValueError if none of `data.frames` suits."""
    if not seconds:
        if 1 not in data.frames:
            raise NotAskedFor("it is a still, and data.frames does not list 1")
        return [Clip()]
    assert data.fps
    if not (lengths := [length for length in data.frames if length > 1]):
        raise NotAskedFor("it is a video, and data.frames lists only 1")
    available = max(math.ceil((seconds - 2 * TOLERANCE_SECONDS) * data.fps), 1)
    if available < min(lengths):
        raise ValueError(
            f"it is too short: {seconds:.2f} s are {count(available, 'frame')} at {data.fps:g} a second, "
            f"and data.frames needs {min(lengths)}"
        )
    frames = max(length for length in lengths if length <= available)
    clips = min(available // frames, data.max_clips)
    starts = (number * (available - frames) // max(clips - 1, 1) for number in range(clips))
    return [Clip(start / data.fps, frames, 1 / data.fps) for start in starts]
