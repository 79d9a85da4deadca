"""Matching images to their caption files, even if another operating system has changed the names' spelling."""

import unicodedata
from collections.abc import Iterable, Sequence

from trainer.data.sources.base import extension, without_extension
from trainer.data.sources.endings import owner_names

TEXT_EXTENSIONS = ("txt", "caption")


class Names:
    """Name lookup that ignores case and Unicode normalisation, as macOS and Windows may. An exact match wins."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._loose = {_normalised(name): name for name in sorted(self._exact, reverse=True)}

    def find(self, name: str) -> str | None:
        return name if name in self._exact else self._loose.get(_normalised(name))


class Sidecars:
    """Caption files of `a.jpg`, in order: `a.jpg.txt`, `a.txt`, `a.txt.txt` (Windows hides the extension it adds)."""

    def __init__(
        self, names: Iterable[str], images: Iterable[str], extensions: Sequence[str] = TEXT_EXTENSIONS
    ) -> None:
        self._extensions, self._stems = extensions, set(map(without_extension, images))
        self._names = Names(name for name in names if extension(name) in extensions)

    def of(self, image: str, *, is_paired: bool = False) -> tuple[str, ...]:
        """The target of a pair, such as `a.after.jpg`, also takes the pair's `a.txt`."""
        stem = without_extension(image)
        bases = dict.fromkeys([image, stem, f"{stem}.txt", *(owner_names(stem) if is_paired else ())])
        names = (f"{base}.{suffix}" for suffix in self._extensions for base in bases)
        found = filter(None, map(self._names.find, names))
        # A sidecar whose stem exactly matches another image belongs to that image.
        return tuple(
            name for name in found if without_extension(name) == stem or without_extension(name) not in self._stems
        )


def _normalised(path: str) -> str:
    folder, _, name = unicodedata.normalize("NFC", path).replace("\xa0", " ").rpartition("/")
    return f"{folder}/{name.casefold()}"
