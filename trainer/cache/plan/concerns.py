"""What looks wrong with single images. The summary counts these concerns, and the preview shows them first."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from trainer.cache.plan.planning import SourceImage
from trainer.data.buckets import View
from trainer.data.references import is_aligned

_LEAST_KEPT = 0.6  # of an image's area, by its crop
_NOT_A_DESCRIPTION = re.compile(r"(?i)[\d\W_]+|[\da-f]{32,}|nan|none|null|\S+\.(jpe?g|png|webp)|https?://\S+")


class Concern(NamedTuple):
    label: str
    """What the preview says beside the image."""
    warning: str
    """What the summary says, with `{images}` for their number and `{names}` for some of them."""


NO_CAPTION = Concern(
    "No caption",
    "No caption for {images}, trained with {instead}: {names}. "
    "Add .txt files, or set the source's `caption` (to '' if this is meant).",
)
ODD_CAPTION = Concern(
    "The caption describes nothing",
    "The caption is only a number, a file name or the like for {images}: {names}. "
    "Check the captions, and the source's `caption_column`.",
)
UNEDITED = Concern(
    "The same file as its reference",
    "The reference is the very same file for {images}, which teaches the model to change nothing: {names}.",
)
UNALIGNED = Concern(
    "Its first reference has another shape",
    "The first reference has another shape for {images}, so it is not cropped with its target: {names}. "
    "That is right unless both show the same scene.",
)
HDR = Concern(
    "HDR, converted with its highlights clipped",
    "Converted {images} from HDR, which clips the highlights: {names}. An editor's export to SDR looks better.",
)
COPY = Concern(
    "An exact copy of another image",
    "Found {images} with an exact copy, and each copy is trained on: {names}.",
)
ENLARGED = Concern("Enlarged to fill its bucket", "Enlarged {images} to fill the bucket: {names}.")
CROPPED = Concern(
    f"Its crop cuts off over {1 - _LEAST_KEPT:.0%}",
    f"The crop cuts off over {1 - _LEAST_KEPT:.0%} of {{images}}: {{names}}. "
    "Raise data.max_aspect_ratio or data.crops.",
)


def find_concerns(images: list[SourceImage], *, has_text: bool) -> dict[Concern, list[SourceImage]]:
    """The images that each concern applies to, with the gravest concern first. It needs none of their pixels."""
    found: dict[Concern, list[SourceImage]] = {
        concern: [] for concern in (NO_CAPTION, ODD_CAPTION, UNEDITED, HDR, CROPPED, COPY, UNALIGNED, ENLARGED)
    }
    of_caption = lru_cache(1024)(_of_caption)
    of_views = cache(lambda views: tuple(_of_views(views)))
    files = Counter(map(_digests, images))
    for image in images:
        concerns = of_views(image.views) + (COPY,) * (files[_digests(image)] > 1) + _of_references(image)
        concerns += (HDR,) * image.record.is_hdr
        for concern in concerns + (of_caption(image.caption) * has_text):
            found[concern].append(image)
    return {concern: own for concern, own in found.items() if own}


def _digests(image: SourceImage) -> tuple[str, ...]:
    return image.record.digest, *(reference.record.digest for reference in image.references)


def _of_references(image: SourceImage) -> tuple[Concern, ...]:
    if not image.references:
        return ()
    (own, *others), (_, first) = _digests(image), image.references[0]
    return (UNEDITED,) * (own in others) + (UNALIGNED,) * (not is_aligned(first.height, first.width, image.views[0][0]))


def _of_caption(caption: str | None) -> tuple[Concern, ...]:
    if caption is None:
        return (NO_CAPTION,)
    return (ODD_CAPTION,) if _NOT_A_DESCRIPTION.fullmatch(caption) else ()


def _of_views(views: tuple[tuple[View, ...], ...]) -> Iterator[Concern]:
    if any(view.scaled_size[0] > view.original_height for view, *_ in views):
        yield ENLARGED
    crops = [view for view in views[0] if not view.flipped]
    (height, width), view = crops[0].scaled_size, crops[0]
    if len(crops) * view.height * view.width < _LEAST_KEPT * height * width:
        yield CROPPED
