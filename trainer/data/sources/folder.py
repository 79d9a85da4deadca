"""Image files, with captions in files beside them."""

import unicodedata
from collections.abc import Iterator

from trainer.data.captions import MAX_CAPTION_BYTES, read_caption
from trainer.data.images import IMAGE_EXTENSIONS, check_file_size
from trainer.data.sources.base import Container, Listing, Member, extension
from trainer.results import Skipped
from trainer.storage import FileInfo, Location

SIDECAR_EXTENSIONS = ("txt", "caption")


def list_images(root: str, files: list[FileInfo], source: int) -> Listing:
    listing = Listing()
    sidecars = _Sidecars(files)
    used = set()
    for file in files:
        if extension(file.path) not in IMAGE_EXTENSIONS:
            continue
        used.add(file.path)
        if (printable := file.path.encode(errors="replace").decode()) != file.path:
            listing.skipped.append(Skipped(f"{root}/{printable}", "its name is not UTF-8; rename it"))
        elif sidecar := sidecars.of(file.path):
            used.add(sidecar.path)
            stamp = f"{file.stamp} {extension(sidecar.path)} {sidecar.stamp}"
            listing.containers.append(
                Container("image", source, f"{root}/{file.path}", stamp, file.size, f"{root}/{sidecar.path}")
            )
        else:
            listing.containers.append(Container("image", source, f"{root}/{file.path}", file.stamp, file.size))
    listing.other_files = [file.path for file in files if file.path not in used]
    return listing


def read_image_file(container: Container, image: Location, sidecar: Location | None) -> Iterator[Member]:
    def read_image() -> bytes:
        check_file_size(container.size)
        return image.read()

    yield Member(
        "", read_image, lambda: read_caption(sidecar.read_range(0, MAX_CAPTION_BYTES + 1)) if sidecar else None
    )


class _Sidecars:
    """For `a.jpg`, the first of `a.jpg.txt`, `a.txt` and `a.txt.txt` (Windows hides the extension that it adds)."""

    def __init__(self, files: list[FileInfo]) -> None:
        texts = [file for file in files if extension(file.path) in SIDECAR_EXTENSIONS]
        self._exact = {file.path: file for file in texts}
        self._loose = {_loosely(file.path): file for file in texts}

    def of(self, image: str) -> FileInfo | None:
        stem = image.rpartition(".")[0]
        for name in (f"{base}.{suffix}" for suffix in SIDECAR_EXTENSIONS for base in (image, stem, f"{stem}.txt")):
            if found := self._exact.get(name) or self._loose.get(_loosely(name)):
                return found
        return None


def _loosely(path: str) -> str:
    # Files that have been through macOS or Windows may differ in how accents are composed, and in case.
    folder, _, name = unicodedata.normalize("NFC", path).rpartition("/")
    return f"{folder}/{name.casefold()}"
