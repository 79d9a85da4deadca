"""Image files, with captions in files beside them, in metadata files, or in kohya's folder names."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import PurePosixPath

from trainer.base.results import Skipped
from trainer.base.text import NotText, count, name_some
from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.captions import MAX_CAPTION_BYTES, CaptionReader, clean_caption
from trainer.data.clips import extensions_read
from trainer.data.images import check_file_size
from trainer.data.sources.base import (
    CaptionPart,
    Container,
    Found,
    ImagePart,
    LeftOut,
    Listing,
    Part,
    extension,
    without_extension,
)
from trainer.data.sources.endings import bare_entries, owner_of
from trainer.data.sources.finding import folders_inside
from trainer.data.sources.leftovers import CONTROL, MASK, describe_use, find_leftovers, masked_by, posters_among
from trainer.data.sources.metadata_files import Described, MetadataFiles
from trainer.data.sources.sidecars import Sidecars
from trainer.data.sources.zips import is_zip, read_file
from trainer.data.transcript import TranscribedLogger
from trainer.storage import Location

log = TranscribedLogger(__name__)

# At most three digits and no leading zero, so that `2024_holiday` and `01_cats` stay ordinary names.
_KOHYA_NAME = r"(?P<name>(?P<repeats>[1-9]\d{0,2})_(?P<words>[^/]+))"
# At the top, in a project's `img`, or in a zip, which often wraps its files in one more folder.
_KOHYA_PATH = re.compile(rf"(?:|(?:.*/)?(?:img|images?)/|.*\.zip/(?:[^/]+/)??){_KOHYA_NAME}/", re.IGNORECASE)


def list_images(found: Found, images: list[str], config: Config) -> Listing:
    """List these of the source's images, less what other tools have left among them."""
    source, files = config.data.sources[found.root.source], {file.path: file for file in found.files}
    every_image = [path for path in files if extension(path) in extensions_read(config.data)]
    find_sidecars = partial(Sidecars(files, every_image).of, is_paired=bool(source.references))
    sidecars = dict(zip(images, map(find_sidecars, images), strict=True))
    with_sidecar = {path for path, own in sidecars.items() if any(files[name].size for name in own)}
    described = MetadataFiles(found, config).describe(images, with_sidecar)
    by_word = _references_by_word(images, source, described)
    named = described.companions.intersection(chain(*described.references.values())).union(*by_word.values())
    images = [path for path in images if path not in named] if named else images

    leftovers: dict[str, str] = {}
    if not source.include_all:
        leftovers, doubtful = find_leftovers(images, {*with_sidecar, *described.captions}, source, files)
        leftovers = _named_by_metadata(described, images, with_sidecar) | leftovers
        if doubtful:
            log.warning(
                "Training on %s with captions, though named like the masks or control images of others: %s. "
                "Move them away, or confirm them with data.sources.%d.include_all=true.",
                *(count(len(doubtful), "image"), name_some(doubtful, 3), found.root.source),
            )
    listing = Listing(
        skipped=described.absent + described.unused_pairs,
        left_out=_report(found, leftovers, config),
        unusable_metadata=described.unusable,
    )

    images = [path for path in images if path not in leftovers]
    if not source.include_all and (posters := posters_among(images)):
        advice = f"Each is named like a video; data.sources.{found.root.source}.include_all=true trains on them too."
        listing.left_out.append(found.left_out("poster", posters, advice))
        images = [path for path in images if path not in posters]
    kohya, used = _kohya_folders(found, source, images), {*every_image, *described.files}
    for path in images:
        problem = described.problems.get(path)
        if problem or path.encode(errors="replace").decode() != path:
            listing.skipped.append(Skipped(found.name(path), problem or "its name is not UTF-8; rename it"))
            continue
        caption, archive = described.captions.get(path), found.archives.get(path)
        own = () if caption else sidecars[path]
        used.update(own)
        stamp = " ".join([files[path].stamp, *(f"{extension(name)} {files[name].stamp}" for name in own)])
        repeats, fallback = kohya.get(path, (1, None))
        if source.caption_column == "label" and not described.files:  # as `datasets` reads a folder for each class
            fallback = fallback or clean_caption(posixpath.basename(posixpath.dirname(path)))
        listing.containers.append(
            Container("image", found.root, path, stamp, files[path].size, own, caption, fallback, repeats, archive)
        )
    listing.other_files = [path for path in files if path not in used]
    if source.references:
        _add_references(listing, found, by_word, described)
    return listing


def _references_by_word(images: list[str], source: SourceConfig, described: Described) -> dict[str, list[str]]:
    """The files that each entry of `references` marks by their names, unless it is a column."""
    columns = {entry for _, entry in described.references}
    return {
        word: [path for path in images if owner_of(path, word)] for word in bare_entries(source) if word not in columns
    }


def _add_references(listing: Listing, found: Found, by_word: dict[str, list[str]], described: Described) -> None:
    """List the references that are among the source's own files."""
    targets, index = {container.path: container for container in listing.containers}, found.root.source
    files = {
        file.path: Container(
            "image", found.root, file.path, file.stamp, file.size, archive=found.archives.get(file.path)
        )
        for file in found.files
    } | targets
    listing.references |= {(index, word): [files[path] for path in paths] for word, paths in by_word.items()}
    for (image, entry), names in described.references.items():
        if image in targets:
            listing.named_references[targets[image], entry] = [files.get(name, name) for name in names]
            listing.references.setdefault((index, entry), []).extend(files[name] for name in names if name in files)


def read_image_file(container: Container, folder: Location, reader: CaptionReader) -> Iterator[Part]:
    def read_image() -> bytes:
        check_file_size(container.size)
        return read_file(folder, container.path, container.archive)

    def read_sidecars() -> str | None:
        for name in container.sidecars:
            try:
                caption = reader.read(read_file(folder, name, container.archive, MAX_CAPTION_BYTES + 1))
            except NotText as error:
                raise NotText(f"{posixpath.basename(name)}: {error}") from None
            if caption:
                return caption
        return None

    file = folder / container.path if container.path else folder
    yield ImagePart("", read_image, file=None if container.archive else file)
    if container.sidecars:
        yield CaptionPart("", read_sidecars)


def _named_by_metadata(described: Described, images: list[str], with_sidecar: set[str]) -> dict[str, str]:
    bare = described.companions - with_sidecar
    companions = {path: MASK if masked_by(without_extension(path)) else CONTROL for path in images if path in bare}
    return companions | {path: "held-out image" for path in images if path in described.held_out}


def _report(found: Found, leftovers: dict[str, str], config: Config) -> list[LeftOut]:
    """The leftovers by their sort, less those that the config uses as masks or as a source of their own."""
    sources, index = config.data.sources, found.root.source
    paths = [path for source in sources for path in (source.path, source.mask, *source.references) if path]
    in_use = folders_inside(config, found.location, paths) if leftovers else ()
    has_masks = (mask := sources[index].mask) and config.locate(mask).address == found.location.address
    by_sort: dict[str, list[str]] = {}
    for path, what in leftovers.items():
        if not path.startswith(in_use) and not (what == MASK and has_masks):
            by_sort.setdefault(what, []).append(path)
    return [found.left_out(what, paths, describe_use(what, index, found.root.label)) for what, paths in by_sort.items()]


def _kohya_folders(found: Found, source: SourceConfig, images: list[str]) -> dict[str, tuple[int, str | None]]:
    """The repeats and caption of each image that lies in a folder with a kohya name, or in a source that has one."""
    if not source.folder_repeats:
        return {}
    own_name = PurePosixPath(found.location.address).name
    start = f"{own_name}/" if is_zip(own_name) else ""
    matches = {path: match for path in images if (match := _KOHYA_PATH.match(start + path))}
    if not matches and (match := re.fullmatch(_KOHYA_NAME, without_extension(own_name) if start else own_name)):
        if "repeats" in source.model_fields_set:
            return dict.fromkeys(images, (1, clean_caption(match["words"])))
        matches = dict.fromkeys(images, match)
    if matches:
        log.info(
            "Taking repeats from the names %s. If they are not kohya's, set data.sources.%d.folder_repeats=false.",
            *(name_some(sorted({match["name"] for match in matches.values()})), found.root.source),
        )
    return {path: (int(match["repeats"]), clean_caption(match["words"])) for path, match in matches.items()}
