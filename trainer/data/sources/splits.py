"""Choosing a split among a source's files."""

import re

from trainer.base.errors import UsageError
from trainer.base.text import name_some
from trainer.config.schema import SourceConfig
from trainer.data.clips import MEDIA_EXTENSIONS
from trainer.data.sources.base import Found, extension
from trainer.data.sources.hub import is_hub_id
from trainer.data.sources.metadata import METADATA_EXTENSIONS
from trainer.storage import FileInfo

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])"
    r"(?P<rest>[^/.\d]*)"
)
_DATASETS_SHARD = re.compile(r"(^|/)train[/-](.*-)?\d{5}-of-\d{5}")  # whose other splits may have any name


def choose_split(found: Found, files: list[FileInfo], source: SourceConfig) -> tuple[list[FileInfo], set[str]]:
    """The files of the source's split, and the paths that were left out because the default, `train`, was taken."""
    if is_hub_id(source.path):
        return files, set()
    paths = [file.path for file in files]
    others = outside_split(paths, source)
    listings = (file.path for file in found.files if extension(file.path) in METADATA_EXTENSIONS)
    if source.split and not _of_split([*paths, *listings], source.split):
        raise UsageError(f"{found.root.label} has no split `{source.split}`. Its files are {name_some(paths)}.")
    return [file for file in files if file.path not in others], set() if source.split else others


def outside_split(paths: list[str], source: SourceConfig) -> set[str]:
    """The paths that belong to other splits than the source's. Empty if they are not divided into splits."""
    if source.split:
        return set(paths).difference(_of_split(paths, source.split) or paths)
    return set() if source.include_all else _outside_train(paths)


def splits_named(path: str) -> set[str]:
    """The folders of this path that are named like a split."""
    return set(filter(_SPLIT.fullmatch, path.lower().split("/")[:-1]))


def _outside_train(paths: list[str]) -> set[str]:
    """The paths that are clearly of other splits.

    The evidence is a pair of names that differ only in the split, such as `train/` and `test/`, or `cc-train-0.tar`
    and `cc-val-0.tar`. `train/` beside `boat/` holds photos of trains. An image's own name is no evidence.
    """
    places = {
        path: (path[: path.rfind("/") + 1] if extension(path) in MEDIA_EXTENSIONS else path).lower() for path in paths
    }
    forms: dict[bool, dict[tuple[str, str], set[str]]] = {True: {}, False: {}}
    for place in set(places.values()):
        for match in _SPLIT.finditer(place):
            form = place[: match.start()], match["rest"].strip("-_ ")
            forms[bool(match["train"])].setdefault(form, set()).add(place)
    divided = [form for form, of in forms[True].items() if form in forms[False] or any(map(_DATASETS_SHARD.search, of))]
    train = {place for form in divided for place in forms[True][form]}
    parents = tuple(before[: before.rfind("/") + 1] for before, _ in divided)
    return {path for path, place in places.items() if place not in train and place.startswith(parents)}


def _of_split(paths: list[str], split: str) -> list[str]:
    """The paths in the split's folder, or else with the split in their name."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    in_folder = [path for path in paths if any(map(word.fullmatch, path.split("/")[:-1]))]
    return in_folder or list(filter(word.search, paths))
