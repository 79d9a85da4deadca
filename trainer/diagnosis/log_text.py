"""A log in a form that does not depend on how it was printed, saved or pasted."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache

# Each is replaced by the string beside it, in this order.
_NOISE = (
    # A log in JSON, or in a Python string, has its control characters written out.
    (re.compile(r"\\{1,4}(?:u001b|x1b)|\^\["), "\x1b"),
    (re.compile(r"\\{1,4}[nr]"), "\n"),
    # Colours, with or without the escape character that pasting drops, and the NULs of UTF-16 appended to UTF-8.
    (re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,40}m|\0"), ""),
    # What torchrun and mpirun put before each line; then srun's label, a Markdown quote and timestamps.
    (re.compile(r"\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std(?:out|err)>:"), " "),
    (re.compile(r"\n(?: {0,4}\d{1,5}:(?= )|>)"), " "),
    (re.compile(r"\n\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}[Z\]]?(?: \[[A-Z]{4,7}\])?"), " "),
    # Tracebacks from rich and IPython show nearby source lines, with the messages of errors that were not raised.
    (re.compile(r"""raise \w{1,40}\(f?(?:"[^"\n]{0,200}"|'[^'\n]{0,200}')"""), " "),
    # GCC and word processors write typographic quotes.
    (re.compile("[\u2018\u2019]"), "'"),
    # Line breaks, and the frames of boxes and progress bars.
    (re.compile(r"[^!-~]{2,}|[^ -~]"), " "),
)


class LogText:
    """Searches a log without regard to case or white space, since a terminal may break a line anywhere in a word.

    Positions count the characters that are not white space.
    """

    def __init__(self, log: str) -> None:
        for noise, replacement in _NOISE:
            log = noise.sub(replacement, log)
        self._readable = log
        self._searchable = log.replace(" ", "").lower()

    def search(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> re.Match[str] | None:
        return _compile(pattern).search(self._searchable, start, end)

    def matches(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> Iterator[re.Match[str]]:
        return _compile(pattern).finditer(self._searchable, start, end)

    def end_of_last(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> int:
        """The position after the last match, or `start` if there is none."""
        return max((match.end() for match in self.matches(pattern, start, end)), default=start)

    def quote(self, match: re.Match[str]) -> str:
        """The matched text, with its case and spaces."""
        return self._readable[self._index(match.start() + 1) - 1 : self._index(match.end())]

    def _index(self, position: int) -> int:
        text = self._readable
        return bisect_left(range(len(text)), position, key=lambda index: index - text.count(" ", 0, index))


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression in which `…` is a short gap. It is lower-cased, so `\\S` and its like won't do."""
    return re.compile(pattern.replace(" ", "").replace("…", ".{0,200}?").lower())
