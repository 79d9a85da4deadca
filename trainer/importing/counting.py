"""Counting images, to convert epochs to steps and to balance regularisation images as the other trainer does."""

import os
from collections.abc import Sequence
from typing import Any

from trainer.importing.draft import Draft
from trainer.importing.keys import Key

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


def balance(draft: Draft, counts: Sequence[tuple[dict[str, Any], int]]) -> int:
    """Repeat regularisation sources until they are half of an epoch. Returns its samples, or 0 if a count is 0."""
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
            f"{draft.trainer} uses as many regularisation samples in an epoch as others. Here every image is used, "
            "so choose `repeats` to even them out."
        )
    return subject + prior if is_known else 0


def steps_per_epoch(draft: Draft, samples: int) -> int | None:
    batch_size: int = draft.get("train.global_batch_size") or draft.get("train.batch_size", 1)
    return -(-samples // batch_size) or None


def epochs_as_steps(draft: Draft, epochs: Key, epoch_steps: int | None, path: str) -> int | None:
    if not epoch_steps:
        epochs.lose(f"{path} counts steps, and the images were not there to count; see `steadytune plan`")
        return None
    draft.notes.append(f"An epoch is taken as {epoch_steps:,} steps, from the images found and for one GPU.")
    return round(float(epochs.value) * epoch_steps)
