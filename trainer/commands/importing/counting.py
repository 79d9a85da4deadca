"""Counting images, to convert epochs to steps."""

import os
from collections.abc import Sequence
from typing import Any

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif")
_NOT_SAMPLES = ("-masklabel.png", "-condlabel.png")


def count_images(folder: str | os.PathLike[str], *, with_subfolders: bool = False) -> int:
    """The images in a folder, or 0 if it is not on this machine."""
    total = 0
    try:
        for _, folders, files in os.walk(os.path.expanduser(folder)):  # noqa: PTH111 (Path raises for an unknown user)
            folders[:] = [name for name in folders if with_subfolders and not name.startswith((".", "_controls"))]
            names = (name.lower() for name in files if not name.startswith("."))
            total += sum(name.endswith(_EXTENSIONS) and not name.endswith(_NOT_SAMPLES) for name in names)
    except ValueError:  # not a path
        return 0
    return total


def note_further_images(draft: Draft, folder: object) -> None:
    draft.notes.append(f"Every image below {folder} is used here, including some that {draft.trainer} skips.")


def samples_in_epoch(counts: Sequence[tuple[dict[str, Any], int]]) -> int:
    """The samples of these sources in an epoch, or 0 if a count is 0. Class images add as many as the subject has."""
    if not all(number for _, number in counts):
        return 0
    subject = sum(number for source, number in counts if not source.get("regularisation"))
    has_class_images = any(source.get("regularisation") for source, _ in counts)
    return 2 * subject if has_class_images else subject


def steps_per_epoch(draft: Draft, samples: int) -> int | None:
    batch_size: int = draft.get("train.global_batch_size") or draft.get("train.batch_size", 1)
    return -(-samples // batch_size) or None


def epochs_as_steps(draft: Draft, epochs: Key, epoch_steps: int | None, path: str) -> int | None:
    if not epoch_steps:
        epochs.lose(f"{path} counts steps, and the images were not there to count; see `steadytune plan`")
        return None
    draft.notes.append(f"An epoch is taken as {epoch_steps:,} steps, from the images found and for one GPU.")
    return round(float(epochs.value) * epoch_steps)
