"""Decoding text files, and formatting counts, sizes and lists for messages."""

import json
import math
import re
from typing import Any, NamedTuple

from charset_normalizer import CharsetMatch, from_bytes

MAX_NESTING = 64


class Decoded(NamedTuple):
    text: str
    assumed: str | None = None
    """The encoding that was guessed, which the user should be told. None if it is certain."""


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Decode Unicode, or else `encoding`, or else Windows-1252, with any line ending. Raises ValueError."""
    if (match := _as_unicode(data)) is not None:
        is_certain = match.bom or match.encoding == "utf_8" or encoding
        text, assumed = str(match), None if is_certain else match.encoding.upper().replace("_", "-")
    else:
        # By line, since rows that were added in another program have its encoding.
        lines = (str(_as_unicode(line) or line.decode("cp1252")) for line in data.splitlines(keepends=True))
        try:
            text, assumed = (data.decode(encoding), None) if encoding else ("".join(lines), "Windows-1252")
        except UnicodeError:
            wanted = f"it is neither Unicode nor {encoding or 'Windows-1252'}"
            raise ValueError(f"{wanted}; save it as UTF-8, or give its source the right `encoding`") from None
    if "\0" in (text := text.rstrip("\0")):
        raise ValueError("it holds a NUL byte, so it is not text, or is cut short; save it as UTF-8")
    # Joining files with `cat` leaves marks inside, and DOS tools end a file with Ctrl-Z.
    return Decoded(text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a"), assumed)


def decode_text(data: bytes) -> str:
    """`decode`, for files that programs write."""
    return decode(data).text


def decode_leniently(data: bytes) -> str:
    """Decode with invalid bytes replaced. For logs, where a few bad bytes are no reason to refuse the rest."""
    match = _as_unicode(data[:400])
    return data.decode(match.encoding if match and match.bom else "utf_8", errors="replace").removeprefix("\ufeff")


def _as_unicode(data: bytes) -> CharsetMatch | None:
    # Only Unicode is detected, as other encodings cannot be told apart in a text as short as a caption. Any even
    # number of bytes passes for UTF-16 without a mark, so that is offered only if they hold NULs.
    is_wide = data.count(0) > 1 and 0 in data.rstrip(b"\0")
    candidates = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if is_wide else ["utf_8"])]
    matches = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    return min(matches, key=lambda match: len(str(match).encode()), default=None)  # the wrong byte order gives CJK


def name_with_excerpt(name: str, text: str) -> str:
    """A file's name with its first words that are not ASCII, from which a user can tell a wrong encoding."""
    words = " ".join([word[:20] for word in text[:1_000_000].split() if not word.isascii()][:2])
    return f"{name} ({words!r})" if words else name


def parse_json(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, which raises ValueError also for nesting that would overflow the stack of whatever walks it."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    check_nesting(value)
    return value


def check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        holders = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for holder in holders for item in holder]):
            return
    raise ValueError("it is nested too deeply")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number_of_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if number_of_bytes < 999.5:
            return f"{number_of_bytes:.3g} {unit}"
        number_of_bytes /= 1000
    return f"{number_of_bytes:,.2f} TB"


def name_some(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "nothing else"


def brief(error: Exception) -> str:
    """A library's message, on one line of bounded length."""
    return " ".join(str(error).split())[:300]


def as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)[:60].strip(".-") or "untitled"
