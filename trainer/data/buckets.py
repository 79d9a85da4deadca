"""Aspect buckets, and how an image is fitted into one."""

import math
from bisect import bisect_left
from typing import NamedTuple


class Clip(NamedTuple):
    """The frames of a video that are on screen at evenly spaced times. Times are in seconds from its first frame."""

    start: float = 0.0
    frames: int = 1
    interval: float = 0.0
    """With 0, one frame is held for the whole clip."""


class View(NamedTuple):
    """An image scaled to cover a bucket, then cropped. The crop is in the scaled image's pixels, as SDXL expects."""

    original_height: int
    original_width: int
    crop_top: int
    crop_left: int
    height: int
    width: int
    flipped: bool = False
    clip: Clip | None = None
    """For a video model, the frames that are cropped. A still is a clip of one."""

    @property
    def geometry(self) -> tuple[int, ...]:
        """The fields of `GEOMETRY`, which manifests store."""
        return tuple(getattr(self, name) for name in GEOMETRY)

    @property
    def scaled_size(self) -> tuple[int, int]:
        scale = max(self.height / self.original_height, self.width / self.original_width)
        return round(self.original_height * scale), round(self.original_width * scale)

    def variants(self, crops: int, *, flip: bool) -> tuple["View", ...]:
        """Evenly spaced crops across the scaled image, and with `flip` their mirror images."""
        views = [self]
        if crops > 1:
            spare_rows, spare_columns = self.scaled_size[0] - self.height, self.scaled_size[1] - self.width
            views = [
                self._replace(crop_top=spare_rows * n // (crops - 1), crop_left=spare_columns * n // (crops - 1))
                for n in range(crops)
            ]
        return tuple(dict.fromkeys([*views, *(view._replace(flipped=True) for view in views if flip)]))

    @property
    def as_seen(self) -> "View":
        """The view with its crop in the flipped image's coordinates, where `crop_left` counts from the other side."""
        return self._replace(crop_left=self.scaled_size[1] - self.width - self.crop_left) if self.flipped else self


GEOMETRY = tuple(name for name in View._fields if name != "clip")


class Buckets:
    """The largest shapes of at most `resolution` squared pixels, with sides that are multiples of `step`."""

    def __init__(self, resolution: int, step: int, max_aspect_ratio: float) -> None:
        square = resolution // step * step
        shapes = {(square, square)}
        for short in range(step, square + 1, step):
            long = resolution**2 // short // step * step
            is_largest = (short + step) * long > resolution**2
            if is_largest and long <= short * max_aspect_ratio:
                shapes |= {(short, long), (long, short)}
        self.shapes = sorted(shapes, key=lambda shape: shape[0] / shape[1])
        self._log_aspects = [math.log(height / width) for height, width in self.shapes]

    def fit(self, height: int, width: int) -> View:
        """The centred crop into the bucket that cuts off least."""
        log_aspect = math.log(height / width)
        above = bisect_left(self._log_aspects, log_aspect)
        neighbours = range(max(above - 1, 0), min(above + 1, len(self.shapes)))
        nearest = min(neighbours, key=lambda index: abs(self._log_aspects[index] - log_aspect))
        view = View(height, width, 0, 0, *self.shapes[nearest])
        scaled_height, scaled_width = view.scaled_size
        return view._replace(crop_top=(scaled_height - view.height) // 2, crop_left=(scaled_width - view.width) // 2)
