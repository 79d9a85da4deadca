"""Image files, with captions in files beside them, in metadata files, or in kohya's folder names."""

import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from trainer.config.schema import SourceConfig
from trainer.data.captions import MAX_CAPTION_BYTES, clean_caption, read_caption
from trainer.data.images import IMAGE_EXTENSIONS, check_file_size
from trainer.data.sources.base import CaptionPart, Container, Found, ImagePart, Listing, Part, extension
from trainer.data.sources.metadata import is_metadata, read_metadata
from trainer.data.sources.sidecars import Names, Sidecars
from trainer.errors import UsageError
from trainer.results import Skipped
from trainer.storage import Location
from trainer.text import count, name_some

log = logging.getLogger(__name__)

# At most three digits and no leading zero, so that `2024_holiday` and `01_cats` stay ordinary names.
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")


def list_images(found: Found, source: SourceConfig) -> Listing:
    listing, root = Listing(), found.root
    files = {file.path: file for file in found.files}
    images = [path for path in files if extension(path) in IMAGE_EXTENSIONS]
    captions, sidecars = _captions_from_metadata(found, source, images, listing), Sidecars(files, images)
    kohya = _kohya_folders(found, source, images)
    used = set(images)
    for path in images:
        if (printable := path.encode(errors="replace").decode()) != path:
            listing.skipped.append(Skipped(f"{root.label}/{printable}", "its name is not UTF-8; rename it"))
            continue
        try:
            caption = clean_caption(captions.get(path, ""), source.several_captions)
        except ValueError as error:
            listing.skipped.append(Skipped(f"{root.label}/{path}", f"its caption cannot be used: {error}"))
            continue
        own = () if caption else sidecars.of(path)
        used.update(own)
        stamp = " ".join([files[path].stamp, *(f"{extension(name)} {files[name].stamp}" for name in own)])
        repeats, fallback = kohya.get(_top_folder(path)) or kohya.get("", (1, None))
        listing.containers.append(
            Container("image", root, path, stamp, files[path].size, own, caption, fallback, repeats)
        )
    listing.other_files = [path for path in files if path not in used]
    return listing


def read_image_file(container: Container, folder: Location, source: SourceConfig) -> Iterator[Part]:
    def read_image() -> bytes:
        check_file_size(container.size)
        return (folder / container.path).read()

    def read_sidecars() -> str | None:
        files = ((folder / name).read_range(0, MAX_CAPTION_BYTES + 1) for name in container.sidecars)
        return next(filter(None, (read_caption(data, source.several_captions) for data in files)), None)

    yield ImagePart("", read_image)
    if container.sidecars:
        yield CaptionPart("", read_sidecars)


def _captions_from_metadata(found: Found, source: SourceConfig, images: list[str], listing: Listing) -> dict[str, str]:
    tables = [file.path for file in found.files if is_metadata(file.path)]
    if not tables:
        return {}
    captions: dict[str, str] = {}
    names, repeated = Names(images), []
    for table in tables:
        folder, rows = posixpath.dirname(table), read_metadata(found.location / table, source)
        absent = []
        for name, caption in rows:
            if (image := _find_image(names, name, folder, found.location)) is None:
                absent += [] if found.is_selection else [name]
            elif source.several_captions:
                captions[image] = f"{captions.get(image, '')}\n{caption}"
            elif caption.strip() and captions.setdefault(image, caption) != caption:
                repeated.append(image)
        if absent and len(absent) == len(rows):
            raise UsageError(
                f"{found.location / table} names no image that exists. It has {name_some(absent, 3)}, which should be "
                f"relative to its own folder. The images are {name_some(images, 3)}."
            )
        reason = f"{table} names it, but there is no such image"
        listing.skipped += [Skipped(f"{found.root.label}/{posixpath.join(folder, name)}", reason) for name in absent]
    if repeated:
        log.warning(
            "The metadata in %s has a second caption for %s, which is not used without `several_captions`: %s.",
            *(found.root.label, count(len(repeated), "image"), name_some(repeated, 3)),
        )
    return captions


def _find_image(names: Names, name: str, folder: str, root: Location) -> str | None:
    for spelling in (name, name.strip().replace("\\", "/")):
        path = posixpath.normpath(posixpath.join(folder, spelling)).removeprefix(f"{root.address}/")
        if image := names.find(path):
            return image
    return None


def _kohya_folders(found: Found, source: SourceConfig, images: list[str]) -> dict[str, tuple[int, str | None]]:
    """Repeats and caption by top folder. The empty name stands for a source that is itself such a folder."""
    if not source.folder_repeats:
        return {}
    names = {folder: folder for folder in sorted(set(map(_top_folder, images))) if _KOHYA_FOLDER.fullmatch(folder)}
    if not names:
        names = {"": PurePosixPath(found.location.address).name}
    matches = {folder: match for folder, name in names.items() if (match := _KOHYA_FOLDER.fullmatch(name))}
    if "" in matches and "repeats" in source.model_fields_set:
        return {"": (1, clean_caption(matches[""][2]))}
    if matches:
        log.info(
            "Taking repeats from the names %s. If they are not kohya's, set data.sources.%d.folder_repeats=false.",
            *(name_some([match[0] for match in matches.values()]), found.root.source),
        )
    return {folder: (int(match[1]), clean_caption(match[2])) for folder, match in matches.items()}


def _top_folder(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""
