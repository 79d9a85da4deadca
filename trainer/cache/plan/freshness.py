"""When a manifest was built, and how the sources have changed since."""

import os
import time
from itertools import islice
from typing import NamedTuple

import pyarrow.compute as pc

from trainer.base.errors import SteadyTuneError
from trainer.base.text import count, name_some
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
from trainer.families import Family
from trainer.storage import is_url, local_path

# Beyond any of these, a comparison would hold up the start.
_MAX_FILES = 20_000
_MAX_INDEX_BYTES = 8 << 20
_MAX_CHANGED_BYTES = 256 << 20


class FileChanges(NamedTuple):
    """How the sources differ from a manifest, as lists of images. A file that was only moved is no change."""

    added: list[str]
    edited: list[str]
    """Those that were replaced, or that have another caption, mask or reference."""
    removed: list[str]
    kept: int
    """The number of the manifest's images that are still in the sources."""

    @property
    def has_changed(self) -> bool:
        return bool(self.added or self.edited or self.removed)

    def __str__(self) -> str:
        groups = {"added": self.added, "edited": self.edited, "removed": self.removed}
        return "; ".join(
            f"{count(len(images), 'image was', 'images were')} {verb} ({name_some(images, 3)})"
            for verb, images in groups.items()
            if images
        )


def describe_age(manifest: Manifest) -> str:
    marker = (manifest.cache.manifests / manifest.id / MARKER).info()
    when = "at an unknown time"
    if marker and 0 < marker.modified < float("inf"):
        when = time.strftime("on %Y-%m-%d at %H:%M %Z", time.localtime(marker.modified))
    return f"The cache {manifest.cache} was built or copied here {when}"


def compare_with_sources(config: Config, family: Family, manifest: Manifest) -> FileChanges | None:
    """None if the sources are not on this host, or if a comparison would not be quick."""
    if (plan := _quick_plan(config, family, manifest)) is None:
        return None
    keys = manifest.table("keys")["key"]
    known_keys = {"", *keys.to_pylist()}
    texts = manifest.table("texts").to_pylist()
    latents = keys.take(pc.list_element(manifest.table("samples")["inputs/latent"], 0)).to_pylist()
    cached = {(latent, tuple(text["captions"])) for latent, text in zip(latents, texts, strict=True)}
    cached_names = {text["source"] for text in texts}
    cached_latents = set(latents)
    skipped = {item.source for item in manifest.skipped()}  # which may be for what only the encoding finds

    builder = SampleBuilder(config, list(filter(reads_pixels, family.inputs)), manifest.marker.recipe)
    added, edited, present = set(), set(), set()
    for sample in (sample for image in plan.images for sample in builder.samples_of(image)):
        latent = sample.keys["latent"][0]
        present.add(latent)
        is_cached = (latent, sample.captions) in cached and all(map(known_keys.issuperset, sample.keys.values()))
        if is_cached or sample.source in skipped:
            continue
        if sample.source in cached_names or latent in cached_latents:
            edited.add(sample.source)
        else:
            added.add(sample.source)
    kept = {text["source"] for latent, text in zip(latents, texts, strict=True) if latent in present}
    return FileChanges(sorted(added), sorted(edited), sorted(cached_names - kept - edited), len(kept))


def _quick_plan(config: Config, family: Family, manifest: Manifest) -> planning.Plan | None:
    cache, recipe = manifest.cache, manifest.marker.recipe
    if manifest.marker.samples > _MAX_FILES or not _are_few_and_here(config):
        return None
    if sum(file.size for file in cache.index.files()) > _MAX_INDEX_BYTES:
        return None
    try:
        listing = planning.list_sources(config)
    except SteadyTuneError:  # as for the empty mount point of a disk that this host does not have
        return None
    index = FileIndex.of_images(cache)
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
