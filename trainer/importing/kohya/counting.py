"""Counting images, which is needed to convert kohya's epochs and to balance regularisation images as it does."""

import re
from pathlib import Path
from typing import Any

from trainer.importing.draft import Draft

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif")
_NUMBERED = re.compile(r"([1-9][0-9]{0,2})_.+")


def count_samples(draft: Draft) -> int:
    """The samples in an epoch, or 0 if a folder is missing. Also raises regularisation repeats as kohya would."""
    counts = [(source, _count(draft, source)) for source in draft.sources]
    subject = sum(number for source, number in counts if not source.get("regularisation"))
    others = [(source, number) for source, number in counts if source.get("regularisation")]
    is_known = subject > 0 and all(number for _, number in counts)
    prior = sum(number for _, number in others)
    if others and is_known and prior <= subject:
        times = round(subject / prior)
        for source, _ in others:
            draft.put_in_source(source, "repeats", source.get("repeats", 1) * times)
        prior *= times
    elif others:
        draft.notes.append(
            "kohya uses as many regularisation samples in an epoch as others. Here every image is used, "
            "so choose `repeats` to even them out."
        )
    return (subject + prior) * (1 + len(draft.get("data.extra_resolutions", []))) if is_known else 0


def _count(draft: Draft, source: dict[str, Any]) -> int:
    try:
        folder = Path(source["path"]).expanduser()
        inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
        if source.get("folder_repeats", True):
            matches = [(path, _NUMBERED.fullmatch(path.name)) for path in inner]
            total = sum(int(match[1]) * _images(path) for path, match in matches if match)
            has_more = _images(folder) or any(_images(path) for path, match in matches if not match)
        else:
            total, has_more = _images(folder), any(map(_images, inner))
    except (OSError, ValueError, RuntimeError):  # not there, not a path, or the home of an unknown user
        return 0
    if has_more:
        draft.notes.append(f"Every image below {folder} is used here, including some that kohya skips.")
    return total * int(source.get("repeats", 1))


def _images(folder: Path) -> int:
    return sum(path.suffix.lower() in _EXTENSIONS and not path.name.startswith(".") for path in folder.iterdir())
