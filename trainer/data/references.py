"""How a reference is cropped and scaled, so that it stays aligned with its target."""

from typing import NamedTuple, Self

from trainer.data.buckets import View

# Editing models and annotators round the sides of what they write, so a pair's shapes are seldom quite equal.
_ASPECT_TOLERANCE = 0.1


class ReferenceView(NamedTuple):
    """A reference stretched to `scaled_size`, then cropped. The crop is in the scaled image's pixels."""

    scaled_size: tuple[float, float]
    crop_top: float
    crop_left: float
    height: int
    width: int
    flipped: bool = False

    @classmethod
    def centred(cls, height: int, width: int, scaled_size: tuple[int, int] | None = None) -> Self:
        """The middle of the scaled image. Without a `scaled_size`, the whole image is stretched to fit."""
        rows, columns = scaled_size or (height, width)
        top, left = (rows - height) // 2, (columns - width) // 2
        return cls((float(rows), float(columns)), float(top), float(left), height, width)

    @classmethod
    def aligned(cls, height: int, width: int, target: View) -> Self:
        """The same part of the picture as the target shows, at another size."""
        rows, columns = target.scaled_size
        scaled_size = rows * height / target.height, columns * width / target.width
        top, left = target.crop_top * height / target.height, target.crop_left * width / target.width
        return cls(scaled_size, top, left, height, width, target.flipped)


def is_aligned(height: int, width: int, target: View) -> bool:
    """Whether a reference of this size has its target's shape, and so is taken to show the same scene."""
    return abs(height / width * target.original_width / target.original_height - 1) <= _ASPECT_TOLERANCE


def cropped_size(height: int, width: int, target: View) -> tuple[int, int]:
    """What the target's crop leaves of an aligned reference, in the reference's pixels."""
    rows, columns = target.scaled_size
    return max(round(height * target.height / rows), 1), max(round(width * target.width / columns), 1)
