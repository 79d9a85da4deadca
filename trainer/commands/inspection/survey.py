"""What a config's sources hold, found by the very code that fills the cache."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from trainer.base import activity
from trainer.base.results import Skipped
from trainer.cache.index import FileIndex
from trainer.cache.layout import Cache
from trainer.cache.plan import planning
from trainer.cache.plan.data_checks import check_captions, check_usable
from trainer.cache.plan.pixels import Crop, Picture, reading_threads, render_all
from trainer.cache.plan.references import check_references
from trainer.cache.plan.scanning import Scanner
from trainer.cache.plan.summary import Summary, summarise
from trainer.cache.plan.thumbnails import Taken, ThumbnailIndex, take_thumbnail
from trainer.config import Config
from trainer.data.holdout import hold_out
from trainer.families import Family

log = logging.getLogger(__name__)

_MOST_DECODED = 10_000  # only to foretell the validation split


class HeldOut(NamedTuple):
    images: set[planning.SourceImage]
    is_exact: bool
    """Whether the run will hold out these very images. If not, it holds out about as many."""


class Survey:
    """Scans the sources. The hashes stay in the cache's index, so that preprocessing need not compute them again."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.has_text, self._threads = config, bool(family.text), reading_threads(config, ranks_on_host=1)
        check_references(config, family)
        self.reference = family.reference
        self._family, self._shapes = family, planning.choose_shapes(config, family)
        self._listing = planning.list_sources(config)
        files, index = self._listing.files, FileIndex.of_images(Cache.of(config))
        records = Scanner(config, self._threads).scan_changed(files, index, workers=None)
        self.plan = planning.plan_images(config, self._shapes, self._listing, records, family)
        check_usable(config, self.plan)
        check_captions(config, family, self.plan, self._listing)

    @cached_property
    def thumbnails(self) -> ThumbnailIndex:
        return ThumbnailIndex(self.config)

    def summarise(self) -> Summary:
        return summarise(self.config, self._listing, self.plan, has_text=self.has_text)

    def decode(self, crops: list[Crop]) -> Iterator[tuple[Crop, Picture]]:
        """The pixels of these crops. Their thumbnails are kept, and the images that fail move to the plan's skips."""
        taken: Taken = {}
        problems, first_crops = {}, {image.first_crop(self.config) for image in self.plan.images}
        for crop, picture in render_all(crops, self.config, threads=self._threads, ahead=2 * self._threads):
            if not isinstance(picture, Exception):
                taken |= take_thumbnail(crop, picture) if crop in first_crops else {}
                yield crop, picture
            else:
                subject = "" if crop.use == "pixels" else f"its {crop.use.split()[-1]} cannot be used: "
                problems[crop.digest] = f"{subject}{picture}"
            activity.current().advance()
        self.thumbnails.add(taken)
        images, self.plan.images = self.plan.images, []
        for image in images:
            parts: tuple[Any, ...] = (image, *filter(None, [image.mask]), *image.references)
            if problem := next(filter(None, (problems.get(part.record.digest) for part in parts)), None):
                self.plan.skipped.append(Skipped(image.source, problem))
            else:
                self.plan.images.append(image)
        if not self.plan.images:
            check_usable(self.config, self.plan)

    def held_out(self) -> HeldOut:
        """The images for validation. This decodes those that have no thumbnail yet."""
        images, is_exact = self._split() if self.config.validation.split else (set(), True)
        return HeldOut(images | {image for image in self.plan.images if not image.repeats}, is_exact)

    def _split(self) -> HeldOut:
        missing = self.thumbnails.of(self.plan.images).missing(self.config)
        is_exact = len(missing) <= _MOST_DECODED
        if is_exact:
            with activity.phase("looking for near-copies", len(missing)):
                for _ in self.decode(missing):
                    pass
        else:
            log.info("Which images are held out for validation is not known until they are preprocessed.")
        images = sorted(self.plan.images, key=lambda image: image.record.digest)
        return HeldOut(self._hold_out(images, with_thumbnails=is_exact), is_exact)

    def _hold_out(self, images: list[planning.SourceImage], *, with_thumbnails: bool) -> set[planning.SourceImage]:
        rows = [(i.source, i.settings(self.config).regularisation or not i.repeats, i.record.digest) for i in images]
        columns = dict(zip(("source", "regularisation", "content"), zip(*rows, strict=True), strict=True))
        if with_thumbnails:
            thumbnails = self.thumbnails.of(images).column().dictionary_decode()
            columns |= {"digest": columns["content"], "thumbnail": thumbnails}
        return {images[row] for row in hold_out(pa.table(columns), self.config.validation)}
