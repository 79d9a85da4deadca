"""From a source's `path` to its files: folders, patterns and hub ids."""

import posixpath
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import islice

from braceexpand import braceexpand

from trainer.base.concurrency import map_ahead
from trainer.base.errors import UsageError
from trainer.base.results import Skipped
from trainer.base.text import count, name_some, parse_json
from trainer.config import Config
from trainer.data.clips import MEDIA_EXTENSIONS
from trainer.data.sources.base import Found, Root, extension
from trainer.data.sources.hub import is_hub_id, resolve_hub_id
from trainer.data.sources.metadata import METADATA_EXTENSIONS, is_metadata
from trainer.data.sources.sidecars import TEXT_EXTENSIONS
from trainer.storage import DiskError, FileInfo, LocalLocation, Location, is_url, without_secrets
from trainer.storage.local import is_loop

MAX_EXPANDED_NAMES = 1_000_000

FindFiles = Callable[[int, str], Found]
"""`find_files` for one config."""


def split_pattern(config: Config, path: str) -> tuple[str, str]:
    """Split into the folder before the first `*` or brace, and the pattern. A path that exists as is has no pattern."""
    signed = re.fullmatch(r"(.*://[^?]*)(\?.*=.*)", path)
    bare, query = signed.groups() if signed else (path, "")
    wildcard = re.search(r"[*{]" if is_url(path) else r"[*?[{]", bare)
    if wildcard is None or (not is_url(path) and config.locate(path).exists()):
        return path, ""
    cut = bare.rfind("/", 0, wildcard.start())
    return (bare[:cut] or "/" if cut >= 0 else ".") + query, bare[cut + 1 :].rstrip("/")


def would_list(config: Config, path: str, file: Location) -> bool:
    """Whether a source with this `path` would include that file, if it existed."""
    folder, pattern = split_pattern(config, path)
    prefix = f"{config.locate(folder).address.rstrip('/')}/"
    parts = file.address.removeprefix(prefix).split("/")
    globs = _expanded(pattern, "data.sources") if pattern else ["**"]
    return file.address.startswith(prefix) and any(_matches_glob(parts, glob.split("/")) for glob in globs)


def find_files(config: Config, index: int, path: str) -> Found:
    """The files at `path`, which is that of the source `index`, or of its masks or references."""
    source = config.data.sources[index].model_copy(update={"path": path})
    if is_hub_id(source.path):
        url, names = resolve_hub_id(source)
        location = config.locate(url)
        # The address leaves out the commit, so that a new one costs only the files that it changed.
        root = Root(index, url, source.path, f"hf://datasets/{source.path}")
        files = [file for file in location.files() if file.path in names or _is_caption(file)]
        return Found(root, location, files, is_selection=True)

    folder, pattern = split_pattern(config, source.path)
    location = config.locate(folder)
    root = Root(index, folder, without_secrets(folder).rstrip("/"), location.address)
    unreadable: dict[str, DiskError] = {}
    if pattern:
        files = _matching(location, pattern, f"data.sources.{index}.path", unreadable)
    elif info := location.info():
        if extension(info.path) in (*MEDIA_EXTENSIONS, *METADATA_EXTENSIONS) or is_metadata(info.path):
            raise UsageError(f"data.sources.{index}.path is the file {location}. Give the folder that holds it.")
        return Found(root, location, [info._replace(path="")])
    else:
        files = _list(location, unreadable)
    own = folders_inside(config, location, [config.output_dir, config.cache_path])
    files = _of_saved_dataset(location, [file for file in files if not file.path.startswith(own)])
    found = Found(root, location, files, bool(pattern))
    errors = {path: unreadable[path] for path in sorted(unreadable) if not f"{path}/".startswith(own)}
    loops = tuple(path for path, error in errors.items() if is_loop(error))
    skipped = (Skipped(found.name(p), f"it cannot be listed: {e.reason}") for p, e in errors.items() if p not in loops)
    return found._replace(unreadable=tuple(skipped), loops=loops)


def folders_inside(config: Config, folder: Location, paths: Iterable[str]) -> tuple[str, ...]:
    """Those of the paths that lie below the folder, relative to it and with a slash at the end."""
    prefix = f"{folder.address.rstrip('/')}/"
    addresses = (config.locate(path).address for path in paths)
    return tuple(f"{address.removeprefix(prefix)}/" for address in addresses if address.startswith(prefix))


def _list(location: Location, unreadable: dict[str, DiskError]) -> list[FileInfo]:
    """The folder's files. What cannot be listed is added to `unreadable`, with its error."""
    if isinstance(location, LocalLocation):
        return location.walk(unreadable.__setitem__)
    return location.files()


def _is_caption(file: FileInfo) -> bool:
    return extension(file.path) in (*TEXT_EXTENSIONS, *METADATA_EXTENSIONS) or is_metadata(file.path)


def _expanded(pattern: str, key: str) -> list[str]:
    too_many = UsageError(f"{key}: {pattern} stands for more than the limit of {MAX_EXPANDED_NAMES:,} names.")
    spans = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)  # the library builds each range whole before it yields
    if any(abs(int(last) - int(first)) > MAX_EXPANDED_NAMES for first, last in spans):
        raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_EXPANDED_NAMES + 1))
    except ValueError:
        raise UsageError(f"{key}: the braces in {pattern} do not match.") from None
    if len(names) > MAX_EXPANDED_NAMES:
        raise too_many
    return names


def _matching(folder: Location, pattern: str, key: str, unreadable: dict[str, DiskError]) -> list[FileInfo]:
    names = _expanded(pattern, key)
    globs = [name.split("/") for name in names if re.search(r"[*?[]", name)]
    plain = {name for name in names if not re.search(r"[*?[]", name)}
    # A web server cannot be listed, and a few shards may lie beside millions of other files.
    are_few = len(names) <= 1000 and all(extension(name) in ("tar", "parquet") for name in names) and not globs
    if are_few or str(folder).startswith(("http://", "https://")):
        infos = map_ahead(lambda name: (name, (folder / name).info()), sorted(plain), threads=folder.parallel_reads)
        listed = [info._replace(path=name) for name, info in infos if info]
    else:
        listed = _list(folder, problems := dict[str, DiskError]())
        tops = {name.partition("/")[0] for name in names}
        unreadable |= {p: why for p, why in problems.items() if any(fnmatchcase(p.split("/")[0], top) for top in tops)}

    unseen, matches = set(plain), set()
    for file in listed:
        parts = file.path.split("/")
        named = plain.intersection("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        unseen -= named
        if named or any(_matches_glob(parts, glob) for glob in globs):
            matches.add(file.path)
    if unseen:
        raise UsageError(
            f"{key}: {folder} is missing {count(len(unseen), 'name')} of {pattern}: {name_some(sorted(unseen))}."
        )
    if not matches:
        raise UsageError(f"{key}: nothing matches {pattern} in {folder}, among {name_some([f.path for f in listed])}.")
    return [file for file in listed if file.path in matches or _is_caption(file)]


def _matches_glob(parts: list[str], glob: list[str]) -> bool:
    """Whether the path, or a folder above it, matches. `**` stands for any number of folders."""
    if not glob or not parts:
        return not glob
    if glob[0] == "**":
        return any(_matches_glob(parts[start:], glob[1:]) for start in range(len(parts)))
    return fnmatchcase(parts[0], glob[0]) and _matches_glob(parts[1:], glob[1:])


def _of_saved_dataset(folder: Location, files: list[FileInfo]) -> list[FileInfo]:
    """Leave out Arrow files that `save_to_disk` did not list in state.json: leftovers of `map` and `filter`."""
    candidates = (file.path for file in files if file.path.endswith("state.json"))  # quicker than each base name
    if not (states := [path for path in candidates if posixpath.basename(path) == "state.json"]):
        return files
    present, unlisted = {file.path for file in files}, set()
    for state in states:
        beside = posixpath.dirname(state)
        arrows = {path for path in present if extension(path) == "arrow" and posixpath.dirname(path) == beside}
        if not arrows:
            continue
        try:
            entries = parse_json((folder / state).read())["_data_files"]
            listed = {posixpath.join(beside, entry["filename"]) for entry in entries}
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            raise UsageError(f"{folder / state} is damaged. Save the data set again.") from None
        if absent := sorted(listed - present):
            raise UsageError(f"The data set in {folder} is incomplete: it is missing {name_some(absent)}.")
        unlisted |= arrows - listed
    return [file for file in files if file.path not in unlisted]
