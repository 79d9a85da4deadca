"""Choosing the samples that are held out for validation, by their content alone."""

import logging
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.base.errors import UsageError
from trainer.config.schema import ValidationConfig
from trainer.data.near_copies import NearCopies

log = logging.getLogger(__name__)

_LARGEST_GROUP = 128  # more near-copies than this, as from a video, stay in training
_SPARE_TRIES = 64


def hold_out(origins: pa.Table, config: ValidationConfig, wanted: int | None = None) -> list[int]:
    """The rows of the first images in `origins`: `wanted` of them, or else as many as the config asks for.

    `origins` has each sample's `source`, `content`, which is equal for exact copies, and `regularisation`, which is
    true for all that is never chosen. With `digest` and `thumbnail` too, near-copies stay together.
    """
    is_subject = pc.invert(origins["regularisation"])
    images = pc.unique(origins["source"].filter(is_subject))
    wanted = wanted or min(math.ceil(round(len(images) * config.split, 9)), config.max_images)
    if "thumbnail" in origins.column_names:
        is_held = _with_near_copies(origins, wanted)
    else:
        # An image's other resolutions go with it, and so do its copies under other names.
        chosen = origins["content"].filter(pc.is_in(origins["source"], images[:wanted]))
        is_held = pc.is_in(origins["content"], pc.unique(chosen))
    if not pc.any(pc.and_not(is_subject, is_held)).as_py():
        raise UsageError("validation.split leaves no image to train on. Add images, or set it to 0.")
    return np.flatnonzero(is_held.to_numpy()).tolist()


def _with_near_copies(origins: pa.Table, wanted: int) -> pa.ChunkedArray:
    """Whether each sample is held out."""
    subjects = origins.select(["digest", "source"]).filter(pc.invert(origins["regularisation"]))
    digests = pc.unique(pa.chunked_array([*subjects["digest"].chunks, *origins["digest"].chunks]))
    subjects = subjects.group_by(["digest", "source"]).aggregate([])
    files = np.bincount(pc.index_in(subjects["digest"], digests).to_numpy(), minlength=len(digests))
    thumbnails = origins["thumbnail"].take(pc.index_in(digests, origins["digest"])).combine_chunks()
    copies = NearCopies(memoryview(thumbnails.buffers()[1])[: len(thumbnails) * thumbnails.type.byte_width])

    held = _choose(_groups(copies, files, wanted + _SPARE_TRIES), files, wanted)
    if not held:
        held = _choose(([picture] for picture in np.flatnonzero(files)[: wanted + _SPARE_TRIES]), files, wanted)
        if held:
            log.warning(
                "The images are so alike that near-copies lie on both sides of the validation split, "
                "so the validation loss will not show overfitting. Add other images, or set validation.split to 0."
            )
    return pc.is_in(origins["digest"], digests.take(held) if held else digests)


def _groups(copies: NearCopies, files: NDArray[np.intp], tries: int) -> Iterator[list[int]]:
    """The whole groups of near-copies around the first pictures that are not just for regularisation."""
    seen: set[int] = set()
    for picture in map(int, np.flatnonzero(files)):
        if picture not in seen:
            seen |= (group := copies.group_of(picture, _LARGEST_GROUP))
            if len(group) <= _LARGEST_GROUP:
                yield sorted(group)
            if not (tries := tries - 1):
                return


def _choose(groups: Iterator[list[int]], files: NDArray[np.intp], wanted: int) -> list[int]:
    """The pictures of the first groups that add up to `wanted` files, or to a few more. Some are left to train on."""
    held: list[int] = []
    too_large, most = [], int(files.sum()) - 1
    for group in groups:
        if files[held + group].sum() <= min(wanted, most):
            held += group
        else:
            too_large.append(group)
        if files[held].sum() == wanted:
            return held
    smallest = min(too_large, key=lambda group: files[group].sum(), default=[])
    return held + smallest if files[held + smallest].sum() <= (min(2 * wanted, most) if held else most) else held
