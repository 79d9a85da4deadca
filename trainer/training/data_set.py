"""Which manifest a run trains on. A new run needs one that is up to date, and a run that has begun keeps its own."""

import logging
from contextlib import suppress

import pyarrow.compute as pc

from trainer.base.errors import SteadyTuneError, UsageError
from trainer.base.results import PreprocessResult
from trainer.cache.compatibility import (
    check_compatible,
    check_text_encoders,
    check_up_to_date,
    find_compatible_manifest,
    find_missing_shards,
)
from trainer.cache.layout import Cache
from trainer.cache.manifest import DamagedManifest, Manifest, open_manifest
from trainer.cache.plan.freshness import FileChanges, compare_with_sources, describe_age
from trainer.checkpoint.format import Provenance
from trainer.checkpoint.settings import Start
from trainer.config import Config
from trainer.data.sources import check_sources_exist
from trainer.families import Family
from trainer.storage import DiskError

log = logging.getLogger(__name__)

_TAKE_IT_IN = "--set checkpoint.allow_data_change=true"


def needs_preprocessing(config: Config, start: Start) -> bool:
    """False if the run can go on from its own manifest, whatever has become of the files."""
    if not start.begun or config.checkpoint.allow_data_change or start.changes_to_the_data(config):
        return True
    if _own_manifest(config, start.begun) is None:
        return True
    if not start.adds_to_the_cache(config):
        return False
    try:
        check_sources_exist(config)
    except UsageError:  # new sample prompts can also be encoded without the files, at each start
        return False
    return True


def choose_manifest(config: Config, family: Family, start: Start, built: str | None, *, reads_files: bool) -> Manifest:
    """`built` is the id of a manifest that this start has committed. `reads_files` is false for --phase train."""
    begun = start.begun
    newest = open_manifest(Cache.of(config), built) if built else None
    if not begun or config.checkpoint.allow_data_change:
        return newest or _current_manifest(config, family)

    own = _own_manifest(config, begun)
    changes = start.changes_to_the_data(config)
    if not newest and (not own or changes or start.adds_to_the_cache(config)):
        newest = find_compatible_manifest(config, family)
        if not own or changes:
            check_compatible(newest, config, family)
    if newest and newest.marker.dataset == begun.dataset:
        is_mixed_alike = begun.shares in (None, newest.marker.recipe.source_shares)
        if is_mixed_alike or changes:  # the user may change the shares
            return newest

    if changes:
        raise _refusal(config, f"{'; '.join(changes)}, which gives other samples", "Restore that")
    if not own:
        assert newest
        reason = (
            "the cache no longer holds its data, and the images, their captions, encoding or shares have changed "
            f"({begun.samples:,} samples then, {newest.marker.samples:,} now)"
        )
        raise _refusal(config, reason, "Restore the cache or the files")
    if not own.marker.recipe.holds_captions or config.lora.text_encoder:
        check_text_encoders(own, config, family)

    files = None
    with suppress(SteadyTuneError):  # the run needs no files, so no fault in them may stop it
        files = compare_with_sources(config, family, own)
    if files and not files.kept and reads_files:
        raise _refusal(config, "data.sources now holds other images", "Add --phase train to go on with its own")
    _report_kept_data(own, files)
    return own


def describe_kept_data(config: Config, provenance: Provenance) -> PreprocessResult:
    """The result of preprocessing for a start that needed none."""
    manifest = open_manifest(Cache.of(config), provenance.manifest)
    assert manifest
    images = pc.count_distinct(manifest.table("texts")["source"]).as_py()
    return PreprocessResult(images, 0, 0, manifest.skipped(), manifest.id)


def _current_manifest(config: Config, family: Family) -> Manifest:
    """The manifest for a new run under --phase train. One that is known to be out of date is refused."""
    manifest = find_compatible_manifest(config, family)
    check_compatible(manifest, config, family)
    check_up_to_date(manifest, family)
    if config.validation.split and not manifest.has_thumbnails:
        raise UsageError(
            f"The cache {manifest.cache} has no thumbnails, so validation.split could hold out near-copies of "
            "training images. Run --phase preprocess with this config, which adds them and encodes nothing."
        )
    files = compare_with_sources(config, family, manifest)
    if files is None:
        log.info(
            "%s. If images or captions have changed since, --phase preprocess brings it up to date.",
            describe_age(manifest),
        )
    elif files.has_changed:
        raise UsageError(
            f"{describe_age(manifest)}, and is out of date: {files}. Run --phase preprocess, or leave out --phase. "
            "To train on the cache as it is, add --set 'data.sources=[]'."
        )
    else:
        log.info("%s, and matches the sources.", describe_age(manifest))
    return manifest


def _own_manifest(config: Config, begun: Provenance) -> Manifest | None:
    """The manifest that the run trains on, if the cache holds all of it, and no shard of it is marked as damaged."""
    cache = Cache.of(config)
    with suppress(DamagedManifest, DiskError):
        if manifest := open_manifest(cache, begun.manifest):
            manifest.verify_tables()
            shards = manifest.shards()
            suspects = {file.path for file in cache.suspects.files()}
            if suspects.isdisjoint(info.shard for info in shards) and not find_missing_shards(cache, shards):
                return manifest
    return None


def _report_kept_data(manifest: Manifest, files: FileChanges | None) -> None:
    if files is None:
        log.info("This run keeps the data it began with. To take in any changes since, add %s.", _TAKE_IT_IN)
    elif files.has_changed:
        log.warning(
            "This run keeps the data it began with. Since then, %s. To take that in, run the same command with %s, "
            "without --phase train, and with a higher train.steps if the run has ended.",
            files,
            _TAKE_IT_IN,
        )
    else:
        log.info("%s, and matches the sources.", describe_age(manifest))


def _refusal(config: Config, reason: str, remedy: str) -> UsageError:
    return UsageError(
        f"Cannot resume the run in {config.output_dir}: {reason}. {remedy}, "
        f"add {_TAKE_IT_IN} to go on with the new data, or choose a new output_dir."
    )
