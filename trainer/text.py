"""Decoding text files in the common encodings, and formatting counts, sizes and lists for messages."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

MAX_NESTING = 64
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins with UTF-16's mark, so it is tried first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending. Raises ValueError for anything else."""
    encoding = _likely_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if not encoding.startswith("utf-8"):
            raise ValueError(f"it is cut short, or is not the {encoding.upper()} that it seems to be") from None
        # By line, since rows that were added in another program have its encoding.
        text = "".join(_decode_line(line, number) for number, line in enumerate(data.splitlines(keepends=True), 1))
    if "\0" in (text := text.rstrip("\0")):
        raise ValueError("it holds a NUL byte, so it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    # Joining files with `cat` leaves marks inside, and DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def _decode_line(line: bytes, number: int) -> str:
    with suppress(UnicodeDecodeError):
        return line.decode()
    with suppress(UnicodeDecodeError):
        # Western text has an accent here and there. Chinese, Japanese or Cyrillic read that way has runs of them.
        if not re.search(rb"[\xa1-\xff]{4}|([\x81-\x9f][\x40-\xfc]){3}", line):
            return line.decode("cp1252")
    raise ValueError(f"line {number} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def decode_leniently(data: bytes) -> str:
    """Decode with invalid bytes replaced. For logs, where a few bad bytes are no reason to refuse the rest."""
    return data.decode(_likely_encoding(data), errors="replace")


def _likely_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    even_zeros, odd_zeros = data[0:400:2].count(0), data[1:400:2].count(0)
    if abs(even_zeros - odd_zeros) > max(len(data[:400]) // 8, 1):  # UTF-16 without a mark, in a Latin script
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return "utf-8"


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
