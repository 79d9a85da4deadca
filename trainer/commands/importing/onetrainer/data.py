"""OneTrainer's concepts, which are our sources."""

import re
from pathlib import Path
from typing import Any

from trainer.commands.importing.counting import count_images, note_further_images, samples_in_epoch
from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.onetrainer.tables import LEFTOVERS
from trainer.commands.importing.sources import (
    ONLY_VALIDATION,
    PRIOR_PREDICTION,
    RANDOM_CROPS,
    put_resolutions,
    side_of_area,
)
from trainer.config.loading import read_config_text

_TYPES = "STANDARD VALIDATION PRIOR_PREDICTION"
_MAX_CROPS = 16


def put_concepts(draft: Draft, args: Table | None, listed: list[Table]) -> int:
    """Convert the concepts of a config, or of none. Returns the samples in an epoch, or 0 if a folder is missing."""
    concepts = [concept for concept in listed if _is_trained_on(concept)]
    images = [draft.section(concept, "image", LEFTOVERS) for concept in concepts]
    texts = [draft.section(concept, "text", LEFTOVERS) for concept in concepts]
    counts = []
    for concept, text in zip(concepts, texts, strict=True):
        source: dict[str, Any] = {"path": BLANK}
        counts.append(_put_folder(draft, source, concept))
        _put_captions(draft, source, text)
        draft.sources.append(source)
    _put_sizes(draft, args, images)
    draft.put_for_all(images, [("enable_random_flip", bool, False, "data.flip")])
    is_cached = not args or args.get("latent_caching", bool, True).value
    crops = [_crops(concept, image, is_cached=is_cached) for concept, image in zip(concepts, images, strict=True)]
    draft.put_shared("data.crops", crops)
    _put_tags(draft, concepts, texts)
    if args:
        _put_masks(draft, args)
    return samples_in_epoch(list(zip(draft.sources, counts, strict=True)))


def _is_trained_on(concept: Table) -> bool:
    is_held_out = (
        concept.choice("type", _TYPES, "STANDARD").value == "VALIDATION"
        or concept.get("validation_concept", bool).value
    )
    repeats = concept.get(concept.first("balancing", "repeats"), float, 1)
    if not (concept.get("enabled", bool, True).value and repeats.value):
        concept.ignore_all("its concept is disabled")
        return False
    if is_held_out:
        concept.lose_all(ONLY_VALIDATION)
    return not is_held_out


def _put_folder(draft: Draft, source: dict[str, Any], concept: Table) -> int:
    """Convert where the images are and how often they count. Returns the concept's samples in an epoch."""
    folder, is_deep = concept.get("path", Path), concept.get("include_subdirectories", bool, False)
    draft.put_in_source(source, "path", folder.value, folder)
    images = count_images(source["path"], with_subfolders=True)
    if not is_deep.value and count_images(source["path"]) < images:
        note_further_images(draft, source["path"])
    is_deep.ignore("subfolders are always used")

    amount = concept.get(concept.first("balancing", "repeats"), float, 1)
    strategy = concept.choice("balancing_strategy", "REPEATS SAMPLES", "REPEATS")
    if strategy.value == "SAMPLES" and not images:
        amount.lose("a number of samples, and the images were not there to count; set the source's `repeats`")
        strategy.ignore()
    else:
        exact = amount.value / images if strategy.value == "SAMPLES" else amount.value
        draft.put_in_source(source, "repeats", max(round(exact), 1), amount, strategy)
        if exact != source.get("repeats"):
            amount.lose("repeats are whole numbers from 1 here, so the nearest stands in")
    source["folder_repeats"] = False

    weight, kind = concept.get("loss_weight", float), concept.choice("type", _TYPES, "STANDARD")
    draft.put_in_source(source, "weight", weight.value, weight)
    if kind.value == "PRIOR_PREDICTION":
        draft.put_in_source(source, "regularisation", True, kind)
        kind.lose(PRIOR_PREDICTION)
    return images * int(source.get("repeats", 1))


def _put_captions(draft: Draft, source: dict[str, Any], text: Table) -> None:
    origin, path = text.choice("prompt_source", "sample concept filename", "sample"), text.get("prompt_path", Path)
    if origin.value == "filename":
        origin.lose("captions come from sidecars or a metadata file here, not from file names")
    elif origin.value != "concept":
        draft.put_in_source(source, "several_captions", True, origin)
    elif file := draft.follow(path, is_required=False):
        lines = [line.strip() for line in read_config_text(file).split("\n") if line.strip()]
        draft.put_in_source(source, "caption", next(iter(lines), None), origin, path)
        draft.notes.append("A source's `caption` is only for images that have none. One in a sidecar comes first.")
        if len(lines) > 1:
            path.lose("a source has one caption here, which is the file's first line")
    else:
        origin.lose("its file of captions was not read; set the source's `caption`")
    path.ignore()


def _put_masks(draft: Draft, args: Table) -> None:
    """OneTrainer's masks lie beside their images."""
    if not (masked := args.get("masked_training", bool)).value:
        args.ignore_among("*masked_*")
        return
    for source in draft.sources:
        folder = source["path"]
        if count_images(folder, with_subfolders=True) and not any(Path(folder).expanduser().rglob("*-masklabel.png")):
            draft.notes.append(f"{folder} has no -masklabel.png files, so its images are trained whole.")
            masked.ignore("no concept has masks")
        else:
            draft.put_in_source(source, "mask", folder, masked)
    if not draft.sources:
        masked.lose("there are no concepts, so set each source's `mask` to its own folder")
    for name in ("unmasked_probability", "unmasked_weight"):
        if (key := args.get(name, float, 0.1)).value:
            key.lose("a mask always applies here, and what it leaves out has no weight")


def _put_sizes(draft: Draft, args: Table | None, images: list[Table]) -> None:
    general = [_sides(args, "resolution")] if args else []
    choices = []
    for image in images:
        is_own = image.get("enable_resolution_override", bool).value
        choices += [_sides(image, "resolution_override")] if is_own else general
        image.ignore("enable_resolution_override", "resolution_override")
    put_resolutions(draft, choices or general)
    if args:
        buckets = args.get("aspect_ratio_bucketing", bool, True)
        draft.put("data.max_aspect_ratio", None if buckets.value else 1, buckets)
        buckets.ignore("buckets are always on")
        args.ignore("resolution")


def _sides(table: Table, name: str) -> tuple[list[int], Key]:
    key = table.get(name, object, "512")
    text = str(key.value).replace(" ", "").lower()
    if size := re.fullmatch(r"(\d{1,6})x(\d{1,6})", text):
        key.lose("images go to buckets of the same area here, not to one size")
        return [side_of_area(int(size[1]), int(size[2]))], key
    if not re.fullmatch(r"\d{1,6}(,\d{1,6})*", text):
        raise table.mistake(key, "a number of pixels, several with commas between them, or a size such as 768x512")
    return [int(side) for side in text.split(",")], key


def _crops(concept: Table, image: Table, *, is_cached: bool) -> tuple[int | None, Key]:
    """With its cache on, OneTrainer too has only so many crops of an image."""
    jitter, variations = image.get("enable_crop_jitter", bool, True), concept.get("image_variations", int, 1)
    jitter.ignore("data.crops follows image_variations")
    variations.ignore()
    if jitter.value and not is_cached:
        return RANDOM_CROPS, jitter
    return (min(variations.value, _MAX_CROPS) if jitter.value and variations.value > 1 else None), variations


def _put_tags(draft: Draft, concepts: list[Table], texts: list[Table]) -> None:
    draft.put_for_all(texts, [("enable_tag_shuffling", bool, False, "captions.shuffle_tags")])
    dropouts = []
    for text in texts:
        is_on, mode = text.get("tag_dropout_enable", bool), text.get("tag_dropout_mode", str, "FULL")
        chance = text.get("tag_dropout_probability", float, 0)
        if is_on.value and chance.value and mode.value != "RANDOM":
            mode.lose("each tag is dropped on its own here, with the same probability")
        dropouts.append((chance.value if is_on.value else 0, chance))
        text.ignore_among("tag_dropout_enable tag_dropout_mode" if is_on.value else "tag_dropout_*")
        if not text.get("caps_randomize_enable", bool).value:
            text.ignore_among("caps_randomize_mode caps_randomize_probability")
    draft.put_shared("captions.tag_dropout", dropouts)
    if draft.get("captions.shuffle_tags") or draft.get("captions.tag_dropout"):
        draft.put_for_all(texts, [("keep_tags_count", int, 1, "captions.keep_tags")])
        variations = [concept.get("text_variations", int, 1) for concept in concepts]
        draft.put_shared("captions.variants", [(key.value, key) for key in variations if key.value > 1])
    else:
        for text in texts:
            text.ignore("keep_tags_count", "tag_delimiter")
    for concept in concepts:
        concept.ignore("text_variations")
