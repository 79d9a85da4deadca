"""For `--phase train`: when the cache was built, and whether the sources have changed since."""

import logging
import os
import time
from contextlib import suppress
from itertools import islice

from trainer.cache.index import FileIndex
from trainer.cache.keys import reads_pixels
from trainer.cache.manifest import MARKER, Manifest
from trainer.cache.plan import planning
from trainer.cache.plan.masks import ALPHA
from trainer.cache.plan.pixels import reading_threads
from trainer.cache.plan.samples import SampleBuilder
from trainer.cache.plan.scanning import Scanner
from trainer.config import Config
from trainer.data.sources.endings import bare_entries
from trainer.data.sources.finding import split_pattern
from trainer.errors import SteadyTuneError
from trainer.families import Family
from trainer.storage import is_url, local_path
from trainer.text import count, name_some

log = logging.getLogger(__name__)

# Beyond any of these, a comparison would hold up the start.
_MAX_FILES = 20_000
_MAX_INDEX_BYTES = 8 << 20
_MAX_CHANGED_BYTES = 256 << 20


def report_freshness(config: Config, family: Family, manifest: Manifest) -> None:
    marker = (manifest.cache.manifests / manifest.id / MARKER).info()
    built = f"The cache {manifest.cache} was built or copied here {_when(marker.modified if marker else 0)}"
    edited = None
    with suppress(SteadyTuneError):  # training needs no sources, so nothing about them may stop it
        edited = _edited_images(config, family, manifest)
    if edited:
        log.warning(
            "%s, and is out of date for %s: %s. This run trains on the cache as it is. "
            "To bring it up to date, run --phase preprocess, or leave out --phase.",
            *(built, count(len(edited), "image"), name_some(edited, 3)),
        )
    elif edited is None:
        log.info("%s. If images or captions have changed since, --phase preprocess brings it up to date.", built)
    else:
        log.info("%s, and matches the sources.", built)


def _when(seconds: float) -> str:
    is_known = 0 < seconds < float("inf")
    return time.strftime("on %Y-%m-%d at %H:%M %Z", time.localtime(seconds)) if is_known else "at an unknown time"


def _edited_images(config: Config, family: Family, manifest: Manifest) -> list[str] | None:
    """The images that were added, removed, replaced or captioned anew. None if that is not quick to tell."""
    if (plan := _quick_plan(config, family, manifest)) is None:
        return None
    recipe, keys = manifest.marker.recipe, {"", *manifest.table("keys")["key"].to_pylist()}
    cached = {row["source"]: tuple(row["captions"]) for row in manifest.table("texts").to_pylist()}
    inputs = list(filter(reads_pixels, family.inputs))
    samples, skipped = SampleBuilder(config, inputs, recipe), {item.source for item in manifest.skipped()}
    edited = set(cached) - {image.source for image in plan.images}
    for sample in (sample for image in plan.images for sample in samples.samples_of(image)):
        is_cached = cached.get(sample.source) == sample.captions and all(map(keys.issuperset, sample.keys.values()))
        if not is_cached and sample.source not in skipped:  # which may be for what only the encoding finds
            edited.add(sample.source)
    return sorted(edited)


def _quick_plan(config: Config, family: Family, manifest: Manifest) -> planning.Plan | None:
    cache, recipe = manifest.cache, manifest.marker.recipe
    if manifest.marker.samples > _MAX_FILES or not _are_few_and_here(config):
        return None
    if sum(file.size for file in cache.index.files()) > _MAX_INDEX_BYTES:
        return None
    listing, index = planning.list_sources(config), FileIndex.of_images(cache)
    scanner, containers = Scanner(config, reading_threads(config, ranks_on_host=1)), listing.files
    if scanner.changed_bytes(containers, index) > _MAX_CHANGED_BYTES:
        return None
    shapes = planning.Shapes(recipe.resolution, recipe.bucket_step, recipe.max_aspect_ratio)
    return planning.plan_images(config, shapes, listing, scanner.scan_changed(containers, index, workers=None), family)


def _are_few_and_here(config: Config) -> bool:
    """Whether all sources are on this host's disks, with few enough files. A store might not answer for minutes."""
    sources = config.data.sources
    paths = [path for s in sources for path in (s.path, s.metadata, s.mask != ALPHA and s.mask) if path]
    paths += [entry for s in sources for entry in s.references if entry not in bare_entries(s)]
    if not paths or any(map(is_url, paths)):
        return False
    roots = [local_path(split_pattern(config, path)[0].removeprefix("file://")) for path in paths]
    names = (
        name for root in roots for _, folders, files in os.walk(root, followlinks=True) for name in folders + files
    )
    return all(map(os.path.exists, roots)) and next(islice(names, _MAX_FILES, None), None) is None
