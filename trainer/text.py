"""Text as people save it."""

import codecs

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins with UTF-16's mark, so it is tried first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending. Raises ValueError for anything else."""
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding).rstrip("\0")
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Joining files with `cat` leaves marks inside, and DOS tools end a file with Ctrl-Z.
            return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252, or holds a NUL byte; save it as UTF-8")


def decode_leniently(data: bytes) -> str:
    """For a log, where a few bytes that make no sense are no reason to refuse the rest."""
    return data.decode(_likely_encodings(data)[0], errors="replace")


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return [encoding]
    even_zeros, odd_zeros = data[0:400:2].count(0), data[1:400:2].count(0)
    if abs(even_zeros - odd_zeros) > max(len(data[:400]) // 8, 1):  # UTF-16 without a mark, in a Latin script
        return ["utf-16-be" if even_zeros > odd_zeros else "utf-16-le"]
    return ["utf-8", "cp1252"]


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
