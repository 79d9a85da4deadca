"""The thumbnails that tell near-copies. Each is taken when its image is decoded anyway, and kept in the index."""

from collections.abc import Iterable

from trainer.cache.build.pixels import Crop, Picture
from trainer.cache.build.planning import SourceImage
from trainer.cache.index import FileIndex, Record
from trainer.cache.layout import Cache
from trainer.config import Config
from trainer.data.images import PIXELS_VERSION
from trainer.data.near_copies import THUMBNAIL_SIDE, thumbnail_of
from trainer.digests import digest_values

_STAMP = f"{PIXELS_VERSION} {THUMBNAIL_SIDE}"

Taken = dict[str, str]
"""Thumbnails in hex, by a hash of their crop's content."""


def take_thumbnail(crop: Crop, picture: Picture) -> Taken:
    """Of a clip's middle frame, since different videos may open alike."""
    return {_key(crop): thumbnail_of(picture[len(picture) // 2] if isinstance(picture, list) else picture).hex()}


class Thumbnails:
    """The thumbnail of each image's first view."""

    def __init__(self, config: Config) -> None:
        self._config, self._index = config, FileIndex(Cache.of(config), "thumbnails")

    def add(self, taken: Taken) -> None:
        for key, thumbnail in taken.items():
            if not self._index.recall(key, _STAMP):
                self._index.remember(key, _STAMP, [Record("", thumbnail)])
        self._index.save()

    def of(self, images: Iterable[SourceImage]) -> tuple[dict[str, bytes], list[Crop]]:
        """The known thumbnails, by the digest of their image's file, and the crops that the others would come from."""
        known, missing = dict[str, bytes](), dict[str, Crop]()
        for image in images:
            if records := self._index.recall(_key(crop := image.first_crop(self._config)), _STAMP):
                known[crop.digest] = bytes.fromhex(records[0].digest)
            else:
                missing.setdefault(crop.digest, crop)
        return known, list(missing.values())


def _key(crop: Crop) -> str:
    return digest_values(*crop.content)
