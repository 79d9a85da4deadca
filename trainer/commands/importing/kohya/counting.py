"""Counting the samples in an epoch of kohya's, whose folder names may hold repeats."""

import re
from pathlib import Path
from typing import Any

from trainer.commands.importing.counting import count_images, note_further_images, samples_in_epoch
from trainer.commands.importing.draft import Draft

_NUMBERED = re.compile(r"([1-9][0-9]{0,2})_.+")


def count_samples(draft: Draft) -> int:
    """The samples in an epoch, or 0 if a folder is missing."""
    samples = samples_in_epoch([(source, _count(draft, source)) for source in draft.sources])
    return samples * (1 + len(draft.get("data.extra_resolutions", [])))


def _count(draft: Draft, source: dict[str, Any]) -> int:
    try:
        folder = Path(source["path"]).expanduser()
        inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    except (OSError, ValueError, RuntimeError):  # not there, not a path, or the home of an unknown user
        return 0
    if source.get("folder_repeats", True):
        matches = [(path, _NUMBERED.fullmatch(path.name)) for path in inner]
        total = sum(int(match[1]) * count_images(path) for path, match in matches if match)
        has_more = count_images(folder) or any(count_images(path) for path, match in matches if not match)
    else:
        total, has_more = count_images(folder), any(map(count_images, inner))
    if has_more:
        note_further_images(draft, folder)
    return total * int(source.get("repeats", 1))
