"""ai-toolkit's `datasets`."""

from pathlib import Path
from typing import Any

from trainer.commands.importing.ai_toolkit.tables import DATASET_REFUSALS, LEFTOVERS
from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.keys import OVERRULED, Key, Table, clean_path, inherited, number
from trainer.commands.importing.pairs import put_references
from trainer.commands.importing.refusals import refuse_unsupported
from trainer.commands.importing.sources import RANDOM_CROPS, check_caption_extension, put_resolutions

_FOR_ALL_SOURCES = (
    ("flip_x", bool, False, "data.flip"),
    ("bucket_tolerance", int, 0, "data.bucket_step"),
    ("shuffle_tokens", bool, False, "captions.shuffle_tags"),
    ("keep_tokens", int, 0, "captions.keep_tags"),
    ("caption_dropout_rate", float, 0, "captions.dropout"),
    ("token_dropout_rate", float, 0, "captions.tag_dropout"),
)


def put_data(draft: Draft, process: Table, train: Table, trigger: Key) -> list[Key]:
    """Convert the data sets, and return their batch sizes."""
    datasets = draft.sections(process, "datasets", LEFTOVERS)
    for dataset in datasets:
        refuse_unsupported(dataset, DATASET_REFUSALS)
    datasets.sort(key=lambda dataset: dataset.get("is_reg", bool, False).value)  # the subject's settings win
    _put_sources(draft, datasets, train, trigger)
    subjects = [dataset for dataset in datasets if not dataset.get("is_reg").value]
    triggers = [inherited((dataset, process), "trigger_word", str) for dataset in subjects] or [trigger]
    draft.put_shared("captions.trigger", [(key.value, key) for key in triggers])
    if not draft.get("captions.trigger"):
        draft.put("captions.replace", {"[trigger]": ""})  # as ai-toolkit does without a trigger word
    draft.put_for_all(datasets, _FOR_ALL_SOURCES)
    crops = [dataset.get("random_crop", bool) for dataset in datasets]
    draft.put_shared("data.crops", [(RANDOM_CROPS if key.value else None, key) for key in crops])
    draft.put_shared("data.max_aspect_ratio", [_aspect_limit(dataset) for dataset in datasets])
    batches = [inherited((dataset, train), "batch_size", int, 1) for dataset in datasets]
    return batches or [train.get("batch_size", int, 1)]


def _put_sources(draft: Draft, datasets: list[Table], train: Table, trigger: Key) -> None:
    """A folder that is listed again only to add resolutions becomes one source."""
    merged: list[tuple[dict[str, Any], list[int]]] = []
    choices = []
    for dataset in datasets:
        source, (sides, key) = _source(draft, dataset, train, trigger), _sides(dataset)
        known = next((known for other, known in merged if other == source and not set(known) & set(sides)), None)
        if known is None:
            merged.append((source, known := []))
        known += sides
        choices.append((known, key))
    draft.sources = [source for source, _ in merged]
    put_resolutions(draft, choices)


def _source(draft: Draft, dataset: Table, train: Table, trigger: Key) -> dict[str, Any]:
    source: dict[str, Any] = {"path": BLANK}
    folder = dataset.get(dataset.first("dataset_path", "folder_path"), Path, "")
    is_listing = folder.value.lower().endswith(".json")  # of images anywhere, so their folder is left to fill in
    draft.put_in_source(source, "metadata" if is_listing else "path", folder.value or None, folder)
    if (caption := dataset.get("default_caption", str)).value:
        word = dataset.get("trigger_word", str).value or trigger.value or ""
        is_class = dataset.get("is_reg", bool, False).value
        draft.put_in_source(
            source, "caption", caption.value.replace("[trigger]", "" if is_class else word).strip(), caption
        )
    repeats = dataset.get("num_repeats", int)
    draft.put_in_source(source, "repeats", repeats.value, repeats)
    source["folder_repeats"] = False
    check_caption_extension(dataset.get(dataset.first("caption_type", "caption_ext"), str, ".txt"))
    _put_controls(draft, source, dataset)

    factor, weight = dataset.get("loss_multiplier", float, 1.0), train.get("reg_weight", float, 1.0)
    if (is_regularisation := dataset.get("is_reg", bool, False)).value:
        draft.put_in_source(source, "regularisation", True, is_regularisation)
        if factor.is_given or weight.is_given:
            draft.put_in_source(source, "weight", factor.value * weight.value, factor, weight)
    elif factor.is_given:
        draft.put_in_source(source, "weight", factor.value, factor)
    weight.ignore("only for regularisation images")

    if (alpha := dataset.get("alpha_mask", bool)).value:
        draft.put_in_source(source, "mask", "alpha", alpha)
        dataset.ignore("mask_path")
    elif (inverted := dataset.get("invert_mask", bool)).value and dataset.has("mask_path"):
        for key in (dataset.get("mask_path"), inverted):
            key.lose("white is trained here, so invert the masks and name their folder in the source's `mask`")
    else:
        masks = dataset.get("mask_path", Path)
        draft.put_in_source(source, "mask", masks.value, masks)
    if "mask" not in source:
        dataset.ignore("mask_min_value", "invert_mask")
    return source


def _put_controls(draft: Draft, source: dict[str, Any], dataset: Table) -> None:
    """The numbered keys, which the web interface writes, overrule `control_path`."""
    keys = [key for position in "123" if (key := dataset.get(f"control_path_{position}", Path)).value]
    listed = dataset.get("control_path")
    if keys or not listed.value:
        folders = [key.value for key in keys]
        listed.ignore(OVERRULED)
    else:
        keys, folders = [listed], listed.value if isinstance(listed.value, list) else [listed.value]
        if not all(isinstance(folder, str) and folder for folder in folders):
            raise dataset.mistake(listed, "a path, or a list of them")
        folders = [clean_path(listed, folder) for folder in folders]
    put_references(draft, source, folders, dataset, *keys)
    is_whole = dataset.get("full_size_control_images", bool, True)
    is_whole.ignore()
    if folders and not is_whole.value:
        is_whole.lose("references are not stretched to 512 x 512 here")
    if folders and draft.reference_counts[-1] > 1:
        draft.notes.append(
            "An image that lacks one of its references is skipped here. ai-toolkit trains on it without."
        )


def _sides(dataset: Table) -> tuple[list[int], Key]:
    key = dataset.get("resolution", object, 512)
    try:
        return [
            round(number(side)) for side in (key.value if isinstance(key.value, list) and key.value else [key.value])
        ], key
    except (ValueError, OverflowError):
        raise dataset.mistake(key, "a number of pixels, or a list of them") from None


def _aspect_limit(dataset: Table) -> tuple[int | None, Key]:
    buckets, square = dataset.get("buckets", bool, True), dataset.get("square_crop", bool)
    buckets.ignore("buckets are always on")
    return (1 if square.value or not buckets.value else None), (square if square.value else buckets)
