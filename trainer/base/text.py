"""Decoding text files, and formatting counts, sizes and lists for messages."""

import codecs
import json
import re
from typing import Any

MAX_NESTING = 64

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}


class NotText(ValueError):
    """The bytes are not text in the encoding that they were read in."""


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Decode by the byte-order mark, or else as `encoding`, or else as UTF-8. Every line ending becomes a newline."""
    encoding = _choose_encoding(data, encoding)
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise NotText(f"line {line} is not valid {encoding}; save the file as UTF-8") from None
    # UTF-16 without a mark would otherwise pass for UTF-8.
    if "\0" in text:
        raise NotText(f"it holds a NUL byte, so it is not text in {encoding}; save the file as UTF-8")
    # Joining files with `cat` leaves marks inside, and DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def decode_leniently(data: bytes, encoding: str | None = None) -> str:
    """Decode with invalid bytes replaced. For a log or the start of a file, which are only searched."""
    return data.decode(_choose_encoding(data, encoding), errors="replace").removeprefix("\ufeff")


def _choose_encoding(data: bytes, encoding: str | None) -> str:
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    return next(marked, encoding or "UTF-8")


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
