"""Normalising captions, so that the text is the same however its file was saved."""

import unicodedata

from trainer.text import decode_text

MAX_CAPTION_BYTES = 256 << 10


def clean_caption(text: str, several: bool = False) -> str | None:
    """Collapse white space, keeping line breaks if there are `several` captions. Returns None for a blank caption."""
    _check_size(len(text))
    if several:
        return "\n".join(filter(None, map(clean_caption, text.split("\n")))) or None
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split())) or None


def caption_in(cell: object, column: str = "", several: bool = False) -> str:
    """The text of a table cell or JSON value. A list of tags is joined; a list of captions gives lines or its first."""
    if isinstance(cell, list) and several and "tag" not in column.lower():
        return "\n".join(clean_caption(caption_in(item)) or "" for item in cell)
    if isinstance(cell, list):
        return ", ".join(map(caption_in, cell if "tag" in column.lower() else cell[:1]))
    if isinstance(cell, bytes):
        return decode_text(cell)
    if isinstance(cell, dict):
        raise ValueError(f"a caption should be text, not an object with the keys {', '.join(map(str, cell))[:80]}")
    is_absent = cell is None or cell != cell  # pandas writes NaN for an empty cell
    return "" if is_absent else str(cell).encode(errors="replace").decode()


def read_caption(data: bytes, several: bool = False) -> str | None:
    _check_size(len(data))
    return clean_caption(decode_text(data), several)


def _check_size(size: int) -> None:
    if size > MAX_CAPTION_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CAPTION_BYTES >> 10} KiB")
