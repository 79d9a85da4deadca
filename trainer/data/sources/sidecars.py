"""Finding the file that belongs to a name, although the two have been through different systems."""

import unicodedata
from collections.abc import Iterable, Sequence

from trainer.data.sources.base import extension

TEXT_EXTENSIONS = ("txt", "caption")


class Names:
    """macOS composes accents differently, and it and Windows ignore case. An exact match wins."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._loose = {_loosely(name): name for name in sorted(self._exact, reverse=True)}

    def find(self, name: str) -> str | None:
        return name if name in self._exact else self._loose.get(_loosely(name))


class Sidecars:
    """For `a.jpg`: `a.jpg.txt`, `a.txt` and `a.txt.txt` (Windows hides the extension that it adds), in that order."""

    def __init__(
        self, names: Iterable[str], images: Iterable[str], extensions: Sequence[str] = TEXT_EXTENSIONS
    ) -> None:
        self._extensions, self._stems = extensions, set(map(_stem, images))
        self._names = Names(name for name in names if extension(name) in extensions)

    def of(self, image: str) -> tuple[str, ...]:
        stem = _stem(image)
        names = (f"{base}.{suffix}" for suffix in self._extensions for base in (image, stem, f"{stem}.txt"))
        found = filter(None, map(self._names.find, names))
        # One that is spelt exactly like another image is that image's.
        return tuple(name for name in found if _stem(name) == stem or _stem(name) not in self._stems)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _loosely(path: str) -> str:
    folder, _, name = unicodedata.normalize("NFC", path).rpartition("/")
    return f"{folder}/{name.casefold()}"
