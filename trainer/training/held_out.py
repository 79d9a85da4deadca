"""Which samples a run validates on. It keeps them to its end, also when it takes in other data."""

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.base.digests import digest_values
from trainer.cache.manifest import open_manifest
from trainer.cache.reader import CacheReader
from trainer.checkpoint import format1
from trainer.checkpoint.format import Format1Split, Provenance, Validation
from trainer.config import Config, plain_config
from trainer.data.holdout import hold_out

log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    samples: list[int]
    """The samples' numbers in the manifest."""
    record: Validation


def choose_held_out(config: Config, samples: CacheReader, begun: Provenance | None = None) -> HeldOut:
    """The sources for validation, and the images of `validation.split`."""
    earlier = _recorded(begun, samples) if begun else None
    then = begun.parsed_config() if begun else config
    is_same_split = _split_settings(then) == _split_settings(config)
    if not config.validation.split:
        split = []
    elif not (begun and earlier and is_same_split):
        split = _split(config, samples, held_before=[])
    elif begun.dataset == samples.manifest.marker.dataset:
        split = _numbers_of(earlier.split, samples)
    else:
        split = _split(config, samples, held_before=_numbers_of(earlier.split, samples))
    held_out = _described(split, samples)

    loss_settings = _loss_settings(config)
    test = digest_values(held_out.record.content, loss_settings)
    if earlier and earlier.content == held_out.record.content and _loss_settings(then) == loss_settings:
        test = earlier.test  # a later release may have further settings, and so another hash
    return HeldOut(held_out.samples, held_out.record.model_copy(update={"test": test}))


def _split(config: Config, samples: CacheReader, held_before: list[int]) -> list[int]:
    """The first images by the hash of their files. If some were held out before, only those and their near-copies."""
    has_thumbnails = samples.manifest.has_thumbnails
    origins = samples.origins(with_thumbnails=has_thumbnails)
    if has_thumbnails:
        order = pc.sort_indices(origins["digest"]).to_numpy()
    else:
        order = np.arange(len(origins))
        log.warning(
            "The cache has no thumbnails, so the validation split may part near-copies. "
            "--phase preprocess with validation.split adds them."
        )
    was_held = np.isin(order, held_before)
    order = np.concatenate([order[was_held], order[~was_held]])
    earlier = origins.take(pa.array(held_before, pa.int64()))
    images = len(pc.unique(earlier["source"].filter(pc.invert(earlier["regularisation"]))))
    return sorted(order[hold_out(origins.take(order), config.validation, images or None)].tolist())


def _described(split: list[int], samples: CacheReader) -> HeldOut:
    numbers = sorted({*split, *np.flatnonzero(samples.repeats == 0).tolist()})  # a validation source has no repeats
    if not numbers:
        return HeldOut([], Validation())
    keys = _latent_keys(samples)
    captions = samples.manifest.table("texts")["captions"].take(numbers).to_pylist()
    content = digest_values(keys.take(numbers).to_pylist(), [variants[:1] for variants in captions])
    split_keys = keys.take(pa.array(split, pa.int64())).to_pylist()
    return HeldOut(numbers, Validation(split=sorted(set(split_keys)), content=content))


def _recorded(begun: Provenance, samples: CacheReader) -> Validation | None:
    """What the run has validated on. Format 1 gives only the rule, which needs the data that it began with."""
    if not isinstance(begun.validation, Format1Split):
        return begun.validation
    if begun.dataset != samples.manifest.marker.dataset:
        if not (manifest := open_manifest(samples.manifest.cache, begun.manifest)):
            return None
        samples = CacheReader(manifest)
    settings = begun.parsed_config().validation
    with_thumbnails = begun.validation.with_near_copies and samples.manifest.has_thumbnails
    split = hold_out(samples.origins(with_thumbnails=with_thumbnails), settings) if settings.split else []
    held_out = _described(split, samples)
    test = format1.validation_test(begun.config, begun.dataset, held_out.samples)
    return held_out.record.model_copy(update={"test": test})


def _latent_keys(samples: CacheReader) -> pa.ChunkedArray:
    """Each sample's first latent, by its key in the cache, which is the same in every manifest."""
    entries = pc.list_element(samples.manifest.table("samples")["inputs/latent"], 0)
    return samples.manifest.table("keys")["key"].take(entries)


def _numbers_of(keys: list[str], samples: CacheReader) -> list[int]:
    is_among = pc.is_in(_latent_keys(samples), pa.array(keys, pa.string()))
    return np.flatnonzero(is_among.to_numpy()).tolist()


def _split_settings(config: Config) -> tuple[float, int]:
    return config.validation.split, config.validation.max_images


def _loss_settings(config: Config) -> list[object]:
    """All that a validation loss depends on, but for the weights and the samples."""
    values = plain_config(config)
    timesteps = {key: value for key, value in values["timesteps"].items() if key != "sampling"}
    return [config.seed, values["loss"], timesteps, config.validation.levels, config.validation.averaged]
