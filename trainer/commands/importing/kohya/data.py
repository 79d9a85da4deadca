"""kohya's data: a data set file, or `train_data_dir` and `reg_data_dir`."""

import re
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import OVERRULED, Key, Table, inherited
from trainer.commands.importing.kohya.controlnet import detect_controlnet
from trainer.commands.importing.kohya.counting import count_samples
from trainer.commands.importing.kohya.tables import LEFTOVERS, REFUSALS
from trainer.commands.importing.refusals import refuse_unsupported
from trainer.commands.importing.sources import (
    ONLY_VALIDATION,
    RANDOM_CROPS,
    Sized,
    check_caption_extension,
    put_sources,
    side_of_area,
)

Scopes = tuple[Table, ...]  # a subset, its data set, [general], and the training file

_FOR_ALL_SOURCES = (
    ("flip_aug", bool, False, "data.flip"),
    ("bucket_reso_steps", int, 0, "data.bucket_step"),
    ("shuffle_caption", bool, False, "captions.shuffle_tags"),
    ("keep_tokens", int, 0, "captions.keep_tags"),
    ("keep_tokens_separator", str, "", "captions.keep_separator"),
    ("caption_dropout_rate", float, 0, "captions.dropout"),
    ("caption_tag_dropout_rate", float, 0, "captions.tag_dropout"),
    ("validation_split", float, 0, "validation.split"),
)


def put_data(draft: Draft, args: Table, document: Any, family: str | None) -> tuple[list[Key], int]:
    """Convert the data. Returns the batch size keys, and the samples in an epoch (0 if they cannot be counted)."""
    file = args.file
    if not document and (named := draft.follow(args.get("dataset_config", Path))):
        file, (document, _) = named, read_document(named)
    if document or file != args.file:
        subsets = _subsets(draft, args, file, document)
        sources = [(_subset_source(draft, scopes), scopes) for scopes in subsets]
        args.ignore("train_data_dir", "reg_data_dir", "in_json", "dataset_repeats")
    else:
        sources = [(source, (args,)) for source in _folder_sources(draft, args)]
    sources.sort(key=lambda pair: pair[0].get("regularisation", False))  # the subject's settings win
    all_scopes = [scopes for _, scopes in sources]

    detect_controlnet(draft, args, [inherited(scopes, "conditioning_data_dir", Path) for scopes in all_scopes], family)
    for source, scopes in sources:
        _put_source_options(draft, source, scopes)
    put_sources(draft, [Sized(source, *_side(scopes)) for source, scopes in sources])
    for name, kind, default, path in _FOR_ALL_SOURCES:
        keys = [inherited(scopes, name, kind, default) for scopes in all_scopes]
        draft.put_shared(path, [(key.value, key) for key in keys])
    for name in ("prefix", "suffix"):
        keys = [inherited(scopes, f"caption_{name}", str, "") for scopes in all_scopes]
        draft.put_shared(f"captions.{name}", [(key.value.strip(", "), key) for key in keys])  # we add the comma
    joiners = [inherited(scopes, "secondary_separator", str) for scopes in all_scopes]
    draft.put_shared("captions.replace", [(key.value and {key.value: ", "}, key) for key in joiners])
    _put_buckets(draft, all_scopes)

    general = args.get("train_batch_size", int, 1)
    general.ignore(OVERRULED)
    batches = [inherited(scopes[1:-1], "batch_size", int) if scopes[1:] else general for scopes in all_scopes]
    return [key if key.is_given else general for key in batches], count_samples(draft)


def _subsets(draft: Draft, args: Table, file: Path, document: Any) -> list[Scopes]:
    top = draft.table(file, "", document, LEFTOVERS)
    general = draft.section(top, "general", LEFTOVERS)
    subsets: list[Scopes] = []
    for dataset in draft.sections(top, "datasets", LEFTOVERS):
        subsets += [(subset, dataset, general, args) for subset in draft.sections(dataset, "subsets", LEFTOVERS)]
    for table in dict.fromkeys(table for scopes in subsets for table in scopes):
        refuse_unsupported(table, REFUSALS)
    if not subsets:
        raise UsageError(f"{file} has no [[datasets.subsets]], so it names no images.")
    for scopes in (held_out := [s for s in subsets if inherited(s, "validation_split", float).value == 1]):
        inherited(scopes, "validation_split", float).lose(ONLY_VALIDATION)
        scopes[0].lose_all(ONLY_VALIDATION)
    return [scopes for scopes in subsets if scopes not in held_out]


def _subset_source(draft: Draft, scopes: Scopes) -> dict[str, Any]:
    source: dict[str, Any] = {"path": BLANK}
    for name, key in (
        ("path", scopes[0].get("image_dir", Path)),
        ("metadata", scopes[0].get("metadata_file", Path)),
        ("caption", inherited(scopes, "class_tokens", str)),
        ("repeats", inherited(scopes, "num_repeats", int, scopes[-1].get("dataset_repeats", int, 1).value)),
    ):
        draft.put_in_source(source, name, key.value, key)
    source["folder_repeats"] = False  # in a data set file, a folder's name means nothing
    if (is_regularisation := scopes[0].get("is_reg", bool)).value:
        draft.put_in_source(source, "regularisation", True, is_regularisation)
    return source


def _folder_sources(draft: Draft, args: Table) -> list[dict[str, Any]]:
    source: dict[str, Any] = {"path": BLANK}
    folder, regularisation = args.get("train_data_dir", Path), args.get("reg_data_dir", Path)
    draft.put_in_source(source, "path", folder.value, folder)
    if (metadata := args.get("in_json", Path)).value:
        draft.put_in_source(source, "metadata", metadata.value, metadata)
        repeats = args.get("dataset_repeats", int, 1)
        draft.put_in_source(source, "repeats", repeats.value, repeats)
        source["folder_repeats"] = False
    args.ignore("dataset_repeats")
    if not regularisation.value:
        return [source]
    second: dict[str, Any] = {"path": BLANK, "regularisation": True}
    draft.put_in_source(second, "path", regularisation.value, regularisation)
    return [source, second]


def _put_source_options(draft: Draft, source: dict[str, Any], scopes: Scopes) -> None:
    weight = scopes[-1].get("prior_loss_weight", float)
    weight.ignore("only for regularisation images")
    if source.get("regularisation"):
        draft.put_in_source(source, "weight", weight.value, weight)

    masked, folder = scopes[-1].get("masked_loss", bool), inherited(scopes, "conditioning_data_dir", Path)
    if draft.get("method") == "controlnet":
        draft.put_in_source(source, "references", folder.value and [folder.value], folder)
        source["folder_repeats"] = False  # these scripts take train_data_dir as the images' own folder
        if masked.value:
            masked.lose("conditioning_data_dir holds the conditions, so name a folder in the source's `mask`")
    elif folder.value:
        draft.put_in_source(source, "mask", folder.value, folder, masked)
        if not masked.value:
            draft.notes.append("conditioning_data_dir is taken as masks, because of the folder's name.")
    elif (alpha := inherited(scopes, "alpha_mask", bool)).value:
        draft.put_in_source(source, "mask", "alpha", alpha, masked)
    masked.ignore()

    if (wildcards := inherited(scopes, "enable_wildcard", bool)).value:
        draft.put_in_source(source, "several_captions", True, wildcards)
        wildcards.lose("each line is a caption, but {a|b} is not expanded")
    for name in ("caption_extension", "caption_extention"):  # kohya reads both spellings
        check_caption_extension(inherited(scopes, name, str, ".txt"))


def _side(scopes: Scopes) -> tuple[int | None, Key]:
    key = inherited(scopes, "resolution", object)
    if not key.is_given:
        return None, key
    sides = _sides(scopes, key)
    return side_of_area(sides[0], sides[-1]), key


def _sides(scopes: Scopes, key: Key) -> list[int]:
    if re.fullmatch(r"[\[ ']*\d{1,6}[ ']*(,[ ']*\d{1,6})?[\] ']*", text := str(key.value)):
        return [int(side) for side in re.findall(r"\d+", text)]
    owner = next(table for table in scopes if table.keys.get("resolution") is key)
    raise owner.mistake(key, "a number of pixels, or a width and a height")


def _put_buckets(draft: Draft, all_scopes: list[Scopes]) -> None:
    ratios: list[tuple[object, Key]] = []
    for scopes in all_scopes:
        enabled, resolution = inherited(scopes, "enable_bucket", bool, False), inherited(scopes, "resolution", object)
        is_square = not resolution.is_given or len(set(_sides(scopes, resolution))) == 1
        ratios.append((1 if is_square and not enabled.value else None, enabled))
        enabled.ignore("buckets are always on")
        if not (enabled.value or is_square):
            enabled.lose("images go to buckets of the same area here, not to one non-square size")
        if not enabled.value:
            for table in scopes:
                table.ignore("min_bucket_reso", "max_bucket_reso", "bucket_no_upscale")
    draft.put_shared("data.max_aspect_ratio", ratios)
    crops = [inherited(scopes, "random_crop", bool) for scopes in all_scopes]
    draft.put_shared("data.crops", [(RANDOM_CROPS if key.value else None, key) for key in crops])
    if draft.get("data.crops"):
        draft.notes.append(f"random_crop becomes {RANDOM_CROPS} cached crops of each image: see data.crops.")
