"""Whether a cache that was filled elsewhere is the one that this config means."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress

import pyarrow.compute as pc

from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cache.claims import claimed_under
from trainer.cache.index import ModelIndex
from trainer.cache.keys import has_input_fingerprint
from trainer.cache.layout import Cache, id_in
from trainer.cache.manifest import Manifest, ShardInfo, list_shards, newest_manifest, open_manifest
from trainer.config import Config, flatten
from trainer.config.prompts import PLACEHOLDER
from trainer.families import Family
from trainer.families.loading.fingerprints import digest_config
from trainer.storage import is_url, without_secrets

log = logging.getLogger(__name__)


def require_manifest(config: Config) -> Manifest:
    cache, name = Cache.of(config), config.cache.name
    if manifest := newest_manifest(cache, name):
        return manifest
    if others := [file.path.removesuffix(".json") for file in cache.names.files() if id_in(file.path) != name]:
        found = f"has no data set `{name}` (cache.name), only {', '.join(others)}"
    else:
        found = "is incomplete: preprocessing has not finished" if list_shards(cache) else "is empty or absent"
    raise UsageError(f"The cache {cache} {found}. Run --phase preprocess first.")


def manifests_under(cache: Cache, name: str) -> Iterator[Manifest]:
    """The newest manifest with this name, then those that runs have claimed under it."""
    yield from filter(None, [newest_manifest(cache, name)])
    yield from filter(None, (open_manifest(cache, manifest_id) for manifest_id in claimed_under(cache, name)))


def find_compatible_manifest(config: Config, family: Family) -> Manifest:
    """The newest manifest under `cache.name`, or if another config made that one, the newest that suits this config."""
    newest = require_manifest(config)
    if not any(_differences(newest, config, family)):
        return newest
    for manifest in manifests_under(newest.cache, config.cache.name):
        if not any(_differences(manifest, config, family)):
            log.warning(
                "The newest data set `%s` was made for another config, so an earlier one is used. "
                "Give each config a cache.name of its own.",
                config.cache.name,
            )
            return manifest
    return newest


def check_compatible(manifest: Manifest, config: Config, family: Family) -> None:
    if differences := list(_differences(manifest, config, family)):
        raise UsageError(
            "\n  ".join([f"The cache {manifest.cache} was made for something else:", *differences])
            + "\nRun --phase preprocess with this config. It encodes only what the cache lacks."
        )
    if missing := find_missing_shards(manifest.cache, manifest.shards()):
        raise UsageError(
            f"The cache {manifest.cache} is incomplete: {count(len(missing), 'shard')} missing or cut short, "
            f"such as {manifest.cache.shard(missing[0])}. Finish copying it, or run --phase preprocess."
        )


def check_up_to_date(manifest: Manifest, family: Family) -> None:
    """Refuse what an earlier release is known to have planned or encoded wrongly."""
    if fault := _planning_fault(manifest):
        raise UsageError(
            f"The cache {manifest.cache} is from a release that {fault}. "
            "Run --phase preprocess, which encodes only what that changes."
        )
    for kind in (family.latent, *family.conditions):
        made = manifest.marker.recipe.inputs.get(kind.name)
        version = None
        with suppress(UsageError):  # it may depend on a tokenizer, which a host that only trains need not have
            version = kind.version
        if made and version and made.version < version:
            raise UsageError(
                f"The cache {manifest.cache} is from a release that encoded the {kind.name} wrongly. "
                "Run --phase preprocess, which encodes that again and nothing else."
            )


def _planning_fault(manifest: Manifest) -> str | None:
    recipe = manifest.marker.recipe
    if recipe.shares is not None:  # recorded by every release without these faults
        return None
    if any(source.get("regularisation") for source in recipe.sources) and not any(recipe.source_shares):
        return "gave class images no equal share"
    captions = pc.list_flatten(manifest.table("texts")["captions"])
    if pc.any(pc.match_substring_regex(captions, PLACEHOLDER.pattern)).as_py():
        return "left placeholders such as [trigger] in the captions"
    return None


def check_text_encoders(manifest: Manifest, config: Config, family: Family) -> None:
    """For a run that encodes its captions in each step: refuse other encoders than those of its manifest."""
    if text := family.text:
        made = manifest.marker.recipe.inputs[text.name]
        if not has_input_fingerprint(text, made, family, ModelIndex(manifest.cache)):
            raise UsageError(
                f"Cannot resume the run in {config.output_dir}: it encodes its captions in each step, and the "
                f"{text.encoder_name} is not the one that it began with. Use that one, or choose a new output_dir."
            )


def find_missing_shards(cache: Cache, shards: list[ShardInfo]) -> list[str]:
    sizes = {shard: info.size for shard, info in list_shards(cache).items()}
    return [info.shard for info in shards if sizes.get(info.shard) != info.size]


def _differences(manifest: Manifest, config: Config, family: Family) -> Iterator[str]:
    recipe, files, data = manifest.marker.recipe, family.files, config.data
    if recipe.family != family.name:
        yield f"the family {recipe.family}, but model.path is {family.name}"
        return

    knows_grid = all(map(files.has_config, family.latent.encoders))
    # A config without sources leaves it to the cache to say how they were prepared.
    keys = data.model_fields_set | ({"max_aspect_ratio", "background"} if data.sources else set())
    keys |= {"bucket_step"} if data.sources and data.bucket_step <= recipe.resolution else set()
    asked = {key: getattr(data, key) for key in keys & {"bucket_step", "max_aspect_ratio", "background"}}
    if resolution := data.resolution or (knows_grid and family.latent.native_resolution):
        asked["resolution"] = resolution
    if data.sources:
        asked["sources"] = describe_sources(config)
    for key, value in sorted(asked.items()):
        if getattr(recipe, key) != value:
            yield f"data.{key} {getattr(recipe, key)}, but this config has {value}"

    variants = describe_variants(config)
    if variants != recipe.variants if data.sources else not _are_among(variants, recipe.variants):
        yield f"the variants {recipe.variants or 'none'}, but this config has {variants or 'none'}"

    # Weights are compared where they happen to be on disk. Training never downloads them.
    index, path = ModelIndex(manifest.cache), config.model.path
    for kind in (family.latent, *family.conditions):
        if (made := recipe.inputs.get(kind.name)) is None:
            if not (family.reference and 0 in family.reference.counts):
                yield f"samples without a {kind.name}"
        elif made.settings != kind.settings:
            yield f"{kind.name} encoded with {made.settings}, but this config has {kind.settings}"
        elif any(
            files.has_config(name) and digest_config(files.config(name)) != made.configs[name] for name in made.configs
        ):
            yield f"another config of the {kind.encoder_name} than that of {path}"
        elif all(map(files.is_on_disk, kind.encoders)) and not has_input_fingerprint(kind, made, family, index):
            yield f"other weights of the {kind.encoder_name} than those of {path}"


def _are_among(asked: dict[str, object], made: dict[str, object]) -> bool:
    return all(made.get(key) == value for key, value in asked.items())


def describe_sources(config: Config) -> list[dict[str, object]]:
    return [
        source.model_dump(exclude_defaults=True)
        | {key: _plain_path(path) for key in ("path", "mask", "metadata") if (path := getattr(source, key))}
        | ({"references": list(map(_plain_path, source.references))} if source.references else {})
        for source in config.data.sources
    ]


def describe_variants(config: Config) -> dict[str, object]:
    keys = {"extra_resolutions", "flip", "crops", "frames", "fps", "max_clips"}
    data = config.data.model_dump(include=keys, exclude_defaults=True)
    return flatten({"data": data, "captions": config.captions.model_dump(exclude={"dropout"}, exclude_defaults=True)})


def _plain_path(path: str) -> str:
    return without_secrets(path).rstrip("/") if is_url(path) else os.path.normpath(path)
