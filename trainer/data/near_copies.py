"""Recognising one picture in several files, such as a photo and its JPEG re-save, by thumbnails of 8 x 8 pixels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

THUMBNAIL_SIDE = 8
THUMBNAIL_BYTES = THUMBNAIL_SIDE**2 * 3

# In levels of 255. A JPEG of quality 20 differs from its original by about 3, and two shots of one scene by over 10.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2, 9
_TOLERANCE_FOR_CONTRAST = 0.15  # faint pictures, such as line drawings, are all close to one another
_MEAN_COLOUR_TOLERANCE = 4


def thumbnail_of(picture: Image.Image) -> bytes:
    return picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX, reducing_gap=2).tobytes()


class NearCopies:
    """Finds the near-copies of a few pictures among many. It compares only pictures of about the same mean colour."""

    def __init__(self, thumbnails: bytes | memoryview) -> None:
        """`thumbnails` holds those of all pictures, one after another. A picture's number is its place there."""
        self._pixels = np.frombuffer(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
        self._means = np.einsum("nyxc->nc", self._pixels, dtype=np.int32) / THUMBNAIL_SIDE**2
        self._by_red = np.argsort(self._means[:, 0])
        self._sorted_means = np.ascontiguousarray(self._means[self._by_red].T)

    def of(self, picture: int) -> NDArray[np.intp]:
        """The pictures that look like this one or like its mirror image, with itself. The relation is symmetric."""
        mean, reach = self._means[picture], _MEAN_COLOUR_TOLERANCE
        start, end = np.searchsorted(self._sorted_means[0], [mean[0] - reach, mean[0] + reach + 1])
        is_close = (np.abs(self._sorted_means[:, start:end] - mean[:, None]) <= reach).all(0)
        candidates = self._by_red[start:end][is_close]
        own, others = self._pixels[[picture]].astype(np.float32), self._pixels[candidates].astype(np.float32)
        distance = np.minimum(_rms(others - own), _rms(others - own[:, :, ::-1]))
        tolerance = _LEAST_TOLERANCE + _TOLERANCE_FOR_CONTRAST * np.minimum(_contrast(own), _contrast(others))
        return candidates[distance <= np.minimum(tolerance, _MOST_TOLERANCE)]

    def group_of(self, picture: int, most: int) -> set[int]:
        """The picture's near-copies, and theirs in turn. The search ends once it has found more than `most`."""
        group, waiting = {picture}, [picture]
        while waiting and len(group) <= most:
            found = set(self.of(waiting.pop()).tolist()) - group
            group |= found
            waiting += sorted(found)
        return group


def _rms(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(np.square(values).mean((1, 2, 3)))


def _contrast(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    return _rms(pixels - pixels.mean((1, 2), keepdims=True))
