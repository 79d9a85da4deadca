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
    """For `a.jpg`, the first of `a.jpg.txt`, `a.txt` and `a.txt.txt` (Windows hides the extension that it adds)."""

    def __init__(self, names: Iterable[str], extensions: Sequence[str] = TEXT_EXTENSIONS) -> None:
        self._extensions = extensions
        self._names = Names(name for name in names if extension(name) in extensions)

    def of(self, image: str) -> str | None:
        stem = image.rpartition(".")[0]
        names = (f"{base}.{suffix}" for suffix in self._extensions for base in (image, stem, f"{stem}.txt"))
        return next(filter(None, map(self._names.find, names)), None)


def _loosely(path: str) -> str:
    folder, _, name = unicodedata.normalize("NFC", path).rpartition("/")
    return f"{folder}/{name.casefold()}"
