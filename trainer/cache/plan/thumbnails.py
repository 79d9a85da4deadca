"""The thumbnails that tell near-copies. Each is taken when its image is decoded anyway, and kept in the index."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from trainer.base.concurrency import batched
from trainer.base.digests import digest_values
from trainer.cache.index import FileIndex, Record
from trainer.cache.layout import Cache
from trainer.cache.plan.key_set import KeySet, as_keys
from trainer.cache.plan.pixels import Crop, Picture
from trainer.cache.plan.planning import SourceImage
from trainer.cache.tables import BLOCK_ROWS
from trainer.config import Config
from trainer.data.images import PIXELS_VERSION
from trainer.data.near_copies import THUMBNAIL_BYTES, THUMBNAIL_SIDE, thumbnail_of

_STAMP = f"{PIXELS_VERSION} {THUMBNAIL_SIDE}"

Taken = dict[str, str]
"""Thumbnails in hex, by a hash of their crop's content."""


def take_thumbnail(crop: Crop, picture: Picture) -> Taken:
    """Of a clip's middle frame, since different videos may open alike."""
    return {_key(crop): thumbnail_of(picture[len(picture) // 2] if isinstance(picture, list) else picture).hex()}


class Thumbnails:
    """The thumbnail of each of these images' first views, as far as it is known."""

    def __init__(self, images: list[SourceImage]) -> None:
        self.images, digests = images, as_keys(image.record.digest for image in images)
        self._digests = KeySet(digests)
        self._numbers = self._digests.numbers_of(digests)
        self._pixels = np.empty((len(self._digests), THUMBNAIL_BYTES), np.uint8)
        self._is_known = np.zeros(len(self._digests), bool)

    @property
    def is_whole(self) -> bool:
        return bool(self._is_known.all())

    def fill(self, by_digest: Iterable[tuple[str, bytes]]) -> None:
        """Take those that are missing, each given with the digest of its image's file."""
        for block in batched(by_digest, BLOCK_ROWS):
            numbers = self._digests.numbers_of(as_keys(digest for digest, _ in block))
            for number, (_, thumbnail) in zip(numbers, block, strict=True):
                if number >= 0 and not self._is_known[number]:
                    self._pixels[number], self._is_known[number] = np.frombuffer(thumbnail, np.uint8), True

    def missing(self, config: Config) -> list[Crop]:
        """The crops that the unknown thumbnails would come from."""
        _, firsts = np.unique(self._numbers, return_index=True)
        return [self.images[first].first_crop(config) for first in np.sort(firsts[~self._is_known])]

    def column(self, repeats: int | Sequence[int] = 1) -> pa.DictionaryArray:
        """Each image's thumbnail, so many times."""
        assert self.is_whole
        kind, pixels = pa.binary(THUMBNAIL_BYTES), pa.py_buffer(self._pixels)
        distinct = pa.FixedSizeBinaryArray.from_buffers(kind, len(self._pixels), [None, pixels])
        return pa.DictionaryArray.from_arrays(np.repeat(self._numbers, repeats), distinct)


class ThumbnailIndex:
    def __init__(self, config: Config) -> None:
        self._config, self._index = config, FileIndex(Cache.of(config), "thumbnails")

    def add(self, taken: Taken) -> None:
        for key, thumbnail in taken.items():
            self._index.remember(key, _STAMP, [Record("", thumbnail)])
        self._index.save()

    def of(self, images: list[SourceImage]) -> Thumbnails:
        self.fill(thumbnails := Thumbnails(images))
        return thumbnails

    def fill(self, thumbnails: Thumbnails) -> None:
        digests = {_key(image.first_crop(self._config)): image.record.digest for image in thumbnails.images}
        thumbnails.fill(
            (digests[key], bytes.fromhex(record.digest))
            for key, stamp, (record,) in self._index.read()
            if stamp == _STAMP and key in digests
        )


def _key(crop: Crop) -> str:
    return digest_values(*crop.content)
