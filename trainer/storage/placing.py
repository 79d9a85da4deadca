"""Putting results into folders that may hold anything, without ever replacing what is there.

No record is kept of who wrote what. A result is compared with whatever has its name, so that writing the same result
again changes nothing, and completes a copy that was cut short. If the two differ, one of them gets another name.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import PurePosixPath

from trainer.base import activity
from trainer.storage.errors import DiskError, explaining
from trainer.storage.local import LocalLocation, scratch_folder
from trainer.storage.location import Location, copy_stream

log = logging.getLogger(__name__)

_BLOCK_BYTES = 8 << 20


@contextmanager
def drafts_for(folder: Location, key: str) -> Iterator[LocalLocation]:
    """An empty local folder in which to make results for `folder`. What is left in it is removed afterwards.

    The `key` names that folder. Commands that run at once need different keys, and a command that is run again with
    the same key clears what it left when it was killed.
    """
    if not isinstance(folder, LocalLocation):
        with scratch_folder() as drafts:
            yield drafts
        return
    named = folder / key
    try:
        with named.drafting() as drafts:
            yield drafts
    except DiskError as error:  # the user knows the folder, and not the hidden one in it
        message = str(error).replace(str(named.draft()), str(folder))
        message = message.replace(str(named), str(folder))
        raise DiskError(message, error.reason) from error


def move_beside(source: Location, folder: Location, names: Sequence[str]) -> list[Location]:
    """Move the files or folders `names` from `source` to `folder`, and return where they are.

    If something else has one of the names, they all get the first number that is free, as in `model-v2.safetensors`.
    """
    for version in count(1):
        targets = {name: folder / _numbered(name, version) for name in names}
        if all(has_room_for(source / name, target) for name, target in targets.items()):
            break
    for name, target in targets.items():
        move(source / name, target)
    return list(targets.values())


def move_over(source: Location, folder: Location, name: str) -> Location:
    """Move the file or folder `name` from `source` to `folder`. Whatever had that name becomes `earlier-<name>`."""
    if not has_room_for(source / name, folder / name):
        set_aside(folder / name, folder, f"earlier-{name}")
    move(source / name, folder / name)
    return folder / name


def set_aside(result: Location, folder: Location, name: str) -> None:
    """Move a file or folder out of the way, to `name` in `folder` or to a numbered name like it."""
    targets = (folder / _numbered(name, version) for version in count(1))
    target = next(target for target in targets if has_room_for(result, target))
    move(result, target)
    log.info("What was at %s is now at %s", result, target)


def write_beside(folder: Location, name: str, data: bytes) -> str:
    """Write the file `name`, or one such as `name-v2` if other content has that name. Returns the name it took."""
    for version in count(1):
        file = folder / _numbered(name, version)
        if not _is_taken(file):
            file.write(data)
            break
        if _holds(file, data):
            break
    return _numbered(name, version)


def write_over(folder: Location, name: str, data: bytes) -> None:
    """Write the file `name`. Other content that had that name becomes `earlier-<name>`."""
    file = folder / name
    if _is_taken(file) and not _holds(file, data):
        set_aside(file, folder, f"earlier-{name}")
    file.write(data)


def has_room_for(result: Location, target: Location) -> bool:
    """Whether moving the result to `target` would overwrite nothing, and mix it with nothing else.

    That is so if the target is free or equal to the result. It is also so for two folders of which one holds a part
    of the other, as after a move that was cut short.
    """
    if not _is_taken(target):
        return True
    if result.info() or target.info():
        return _are_equal(result, target)
    result_paths = {file.path for file in result.files()}
    target_paths = {file.path for file in target.files()}
    if not target_paths:
        return target.exists()  # an empty folder, and not a dangling link
    if not (target_paths <= result_paths or result_paths <= target_paths):
        return False
    return all(_are_equal(result / path, target / path) for path in result_paths & target_paths)


def move(result: Location, target: Location) -> None:
    """Move a file or folder to a target that `has_room_for` it. After a kill, one of the two places has all of it."""
    if isinstance(result, LocalLocation) and isinstance(target, LocalLocation) and not target.exists():
        with explaining("write", target):
            target.path.parent.mkdir(parents=True, exist_ok=True)
            is_one_disk = result.path.parent.stat().st_dev == target.path.parent.stat().st_dev
        if is_one_disk:  # not so if, say, `checkpoints` is a link to another
            target.publish(result)
            return
    if result.info():
        _copy_if_absent(result, target)
        result.remove()
        return

    # A loader begins at the JSON files at the top of a folder. They come last and go first, so it never loads half.
    paths = [file.path for file in result.files()]
    paths.sort(key=lambda path: (path.endswith(".json"), "/" not in path))
    for path in paths:
        _copy_if_absent(result / path, target / path)
    for path in reversed(paths):
        (result / path).remove()
    if isinstance(result, LocalLocation) and not any(path.is_file() for path in result.path.rglob("*")):
        result.remove()  # its empty folders. Hidden files are not listed, so they were not copied, and stay


def _numbered(name: str, version: int) -> str:
    """Version 1 of `model.safetensors` is that name itself, and version 2 is `model-v2.safetensors`."""
    if version == 1:
        return name
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}-v{version}"))


def _is_taken(location: Location) -> bool:
    """Whether anything has this name, even a dangling link, such as one to a disk that is not mounted."""
    return location.exists() or (isinstance(location, LocalLocation) and location.path.is_symlink())


def _holds(file: Location, data: bytes) -> bool:
    info = file.info()
    return info is not None and info.size == len(data) and file.read() == data


def _are_equal(first: Location, second: Location) -> bool:
    """Whether the locations are two separate files with the same bytes."""
    first_info = first.info()
    second_info = second.info()
    if not (first_info and second_info and first_info.size == second_info.size):
        return False
    is_local = isinstance(first, LocalLocation) and isinstance(second, LocalLocation)
    if is_local and os.path.realpath(first.address) == os.path.realpath(second.address):
        return False  # a link is no second copy
    for start in range(0, first_info.size, _BLOCK_BYTES):
        if first.read_range(start, _BLOCK_BYTES) != second.read_range(start, _BLOCK_BYTES):
            return False
        activity.note_transfer()
    return True


def _copy_if_absent(file: Location, target: Location) -> None:
    if not target.info():
        with on_disk(file) as local:
            target.upload(local.path)


@contextmanager
def on_disk(file: Location) -> Iterator[LocalLocation]:
    """The file itself, or a temporary copy of one that is in an object store."""
    if isinstance(file, LocalLocation):
        yield file
        return
    with scratch_folder() as scratch:
        with file.open() as source, (scratch.path / "copy").open("wb") as copy:
            copy_stream(source, copy)
        yield scratch / "copy"
