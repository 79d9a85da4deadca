"""One spelling for a caption, however its file was saved."""

import unicodedata

from trainer.text import decode_text

MAX_CAPTION_BYTES = 256 << 10


def clean_caption(text: str) -> str | None:
    """Line breaks and runs of spaces become one space. A blank caption is no caption."""
    _check_size(len(text))
    return unicodedata.normalize("NFC", " ".join(text.split())) or None


def read_caption(data: bytes) -> str | None:
    _check_size(len(data))
    return clean_caption(decode_text(data))


def _check_size(size: int) -> None:
    if size > MAX_CAPTION_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CAPTION_BYTES >> 10} KiB")
