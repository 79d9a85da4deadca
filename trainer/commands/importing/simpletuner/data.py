"""SimpleTuner's data backend file. What a backend leaves out comes from config.json."""

import math
from pathlib import Path
from typing import Any

from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.keys import Key, Table, inherited
from trainer.commands.importing.pairs import note_reference_size
from trainer.commands.importing.refusals import refuse_unsupported
from trainer.commands.importing.simpletuner.conditioning import Conditioning
from trainer.commands.importing.simpletuner.tables import BACKEND_REFUSALS, LEFTOVERS
from trainer.commands.importing.sources import PRIOR_PREDICTION, RANDOM_CROPS, Sized, put_sources

_CACHES = ("text_embeds", "image_embeds", "conditioning_image_embeds")
_HUB_OPTIONS = (
    ("split", "split"),
    ("revision", "revision"),
    ("dataset_config", "subset"),
    ("image_column", "image_column"),
    ("caption_column", "caption_column"),
)


def put_data(draft: Draft, args: Table, file: Path, document: Any) -> None:
    backends = [backend for backend in draft.tables(file, "backends", document, LEFTOVERS) if _has_images(backend)]
    partners = [backend for backend in backends if _is_conditioning(backend)]
    images = [backend for backend in backends if backend not in partners]
    conditioning = Conditioning(draft, args, partners)
    sources = [_source(draft, backend, args) for backend in images]
    entries = [
        Sized(paired, *_side(backend, args))
        for backend, source in zip(images, sources, strict=True)
        for paired in conditioning.attach(source, backend)
    ]
    put_sources(draft, entries)
    conditioning.report()
    note_reference_size(draft, "sizes references as their backend says, and crops strict ones like their targets")
    _put_crops(draft, images)
    _put_shuffling(draft, images)
    prefixes = []
    for backend, source in zip(images, sources, strict=True):
        prepend = inherited((backend, args), "prepend_instance_prompt", bool)
        prompt = inherited((backend, args), "instance_prompt", str)
        is_prefix = prepend.value and "caption" not in source
        prefixes += [(prompt.value if is_prefix else None, key) for key in (prepend, prompt)[: 1 + bool(is_prefix)]]
        prompt.ignore()
        prepend.ignore()
    draft.put_shared("captions.prefix", prefixes)


def _is_conditioning(backend: Table) -> bool:
    """SimpleTuner's own guide to Kontext leaves out the `dataset_type` of the references."""
    if backend.has("dataset_type"):
        return bool(backend.get("dataset_type").value == "conditioning")
    return backend.has("conditioning_type") and not backend.has("conditioning_data")


def _has_images(backend: Table) -> bool:
    kind = backend.get("dataset_type", str, "image")
    if backend.get(backend.first("disabled", "disable"), bool).value:
        backend.ignore_all("its backend is disabled")
        return False
    refuse_unsupported(backend, BACKEND_REFUSALS)
    if kind.value in _CACHES:
        backend.ignore_all("its backend is a cache; ours is at cache.path")
    elif kind.value not in ("image", "conditioning"):
        backend.lose_all("its backend holds something other than images to train on")
    kind.ignore("the same as the default here")
    return kind.value in ("image", "conditioning")


def _source(draft: Draft, backend: Table, args: Table) -> dict[str, Any]:
    source: dict[str, Any] = {"path": BLANK}
    _put_location(draft, source, backend)
    repeats = backend.get("repeats", int, 0)
    draft.put_in_source(source, "repeats", repeats.value + 1, repeats)  # SimpleTuner counts only the extra uses
    source["folder_repeats"] = False
    _put_captions(draft, source, (backend, args))
    if (prior := backend.get(backend.first("is_regularisation_data", "is_regularization_data"), bool)).value:
        draft.put_in_source(source, "regularisation", True, prior)
        prior.lose(PRIOR_PREDICTION)
    return source


def _put_location(draft: Draft, source: dict[str, Any], backend: Table) -> None:
    kind = backend.get("type", str, "local")
    if kind.value == "local":
        folder = backend.get("instance_data_dir", Path)
        draft.put_in_source(source, "path", folder.value, folder, kind)
        kind.ignore()
    elif kind.value == "huggingface":
        name = backend.get("dataset_name", Path)
        draft.put_in_source(source, "path", name.value, name, kind)
        options = draft.section(backend, "huggingface", LEFTOVERS)
        for theirs, ours in _HUB_OPTIONS:
            key = inherited((options, backend), theirs, object)
            draft.put_in_source(source, ours, key.value, key)
    elif kind.value == "aws" and (bucket := backend.get("aws_bucket_name", Path)).value:
        prefix = backend.get("aws_data_prefix", Path, "")
        url = f"s3://{bucket.value}"
        draft.put_in_source(source, "path", f"{url}/{prefix.value.strip('/')}".rstrip("/"), kind, bucket, prefix)
        endpoint, region = backend.get("aws_endpoint_url", Path), backend.get("aws_region_name", str)
        store = {"endpoint_url": endpoint.value} if endpoint.value else {}
        store |= {"client_kwargs": {"region_name": region.value}} if region.value else {}
        if store:
            draft.put("storage_options", draft.get("storage_options", {}) | {url: store}, endpoint, region)
    else:
        kind.lose("not a kind of source here; see docs/data.md")


def _put_captions(draft: Draft, source: dict[str, Any], scopes: tuple[Table, Table]) -> None:
    strategy = inherited(scopes, "caption_strategy", str, "filename")
    only = inherited(scopes, "only_instance_prompt", bool)
    if strategy.value == "instanceprompt" or only.value:
        prompt = inherited(scopes, "instance_prompt", str)
        draft.put_in_source(source, "caption", prompt.value, prompt, strategy, only)
        draft.notes.append("A source's `caption` is for images that have none. One in a sidecar or column comes first.")
    elif strategy.value == "textfile":
        whole = inherited(scopes, "disable_multiline_split", bool)
        draft.put_in_source(source, "several_captions", not whole.value, strategy, whole)
    elif strategy.value == "huggingface":
        strategy.ignore("captions are found automatically")
    elif scopes[0].has("type"):
        strategy.lose("captions come from sidecars or a metadata file here, not from file names or other tables")


def _side(backend: Table, args: Table) -> tuple[int | None, Key]:
    size = inherited((backend, args), "resolution", float, 1024)
    unit = inherited((backend, args), "resolution_type", str, "pixel_area")
    unit.ignore("converted into data.resolution")
    if unit.value == "area":  # in megapixels
        return round(math.sqrt(abs(size.value) * 1e6) / 64) * 64 or 1, size
    if unit.value != "pixel_area" and not (unit.value == "pixel" and _is_square(backend)):
        unit.lose("the resolution is the square root of the area here, not the shorter side")
    return round(size.value) or 1, size


def _is_square(backend: Table) -> bool:
    return bool(backend.get("crop", bool).value) and backend.get("crop_aspect", str, "square").value == "square"


def _put_crops(draft: Draft, backends: list[Table]) -> None:
    squares = [(1 if _is_square(b) else None, b.get("crop_aspect", str, "square")) for b in backends]
    draft.put_shared("data.max_aspect_ratio", squares)
    styles: list[tuple[object, Key]] = []
    for backend in backends:
        crop, style = backend.get("crop", bool), backend.get("crop_style", str, "random")
        crop.ignore("images are always cropped to their bucket")
        if crop.value and backend.get("crop_aspect", str, "square").value not in ("square", "preserve"):
            backend.get("crop_aspect").lose("each image goes to the bucket of the nearest shape here")
        if crop.value and style.value not in ("random", "center", "centre"):
            style.lose("crops are central or random here")
        backend.ignore("crop_aspect", "crop_style")
        styles.append((RANDOM_CROPS if crop.value and style.value == "random" else None, style))
    draft.put_shared("data.crops", styles)


def _put_shuffling(draft: Draft, backends: list[Table]) -> None:
    tables = [draft.section(backend, "caption_shuffle", LEFTOVERS) for backend in backends]
    switches = [table.get("enable", bool, False) for table in tables]
    draft.put_shared("captions.shuffle_tags", [(key.value, key) for key in switches])
    if draft.get("captions.shuffle_tags"):
        for name, path in (("count", "captions.variants"), ("position_start", "captions.keep_tags")):
            draft.put_shared(path, [(key.value, key) for table in tables if (key := table.get(name, int)).is_given])
