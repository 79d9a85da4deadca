"""Normalising captions, so that the text is the same however its file was saved."""

import re
import unicodedata
from typing import NamedTuple, Self

from trainer.base.text import decode_text
from trainer.config import Config

MAX_CAPTION_BYTES = 256 << 10
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # a captioner's redirected output may hold colours
_MAX_WORDS_PER_TAG = 3  # on average; the lines of wrapped prose are longer


class CaptionReader(NamedTuple):
    """The settings that decide which caption a source's bytes give. Its methods raise ValueError for a bad one."""

    several: bool = False
    encoding: str | None = None
    has_tags: bool = False

    @classmethod
    def of(cls, config: Config, index: int) -> Self:
        source, captions = config.data.sources[index], config.captions
        return cls(source.several_captions, source.encoding, captions.shuffle_tags or captions.tag_dropout > 0)

    def read(self, value: object, column: str = "") -> str | None:
        """The caption in a file's bytes, a table's cell or a JSON value. None if it is blank."""
        text = self._text(value, column)
        check_caption_size(len(text))
        text = _TERMINAL_CODE.sub("", text)
        if self.has_tags and not self.several and "\n" in text.strip():
            tags = [tag for tag in map(str.strip, re.split(r"[,\n]", text)) if tag]
            text = ", ".join(tags) if len(text.split()) <= _MAX_WORDS_PER_TAG * len(tags) else text
        return clean_caption(text, self.several)

    def _text(self, value: object, column: str) -> str:
        """A list of tags is joined. A list of captions gives lines, or its first."""
        if isinstance(value, list):
            are_tags = "tag" in column.lower()
            items = [self._text(item, "") for item in (value if are_tags or self.several else value[:1])]
            check_caption_size(sum(map(len, items)))
            return (", " if are_tags else "\n").join(" ".join(item.split()) for item in items)
        if isinstance(value, str | bytes):
            check_caption_size(len(value))
        if isinstance(value, bytes):
            return decode_text(value, self.encoding)
        if isinstance(value, dict):
            raise ValueError(f"a caption should be text, not an object with the keys {', '.join(map(str, value))[:80]}")
        is_absent = value is None or value != value  # pandas writes NaN for an empty cell
        return "" if is_absent else str(value).encode(errors="replace").decode()


def clean_caption(text: str, several: bool = False) -> str | None:
    """Collapse white space, keeping line breaks if there are `several` captions. Returns None for a blank caption."""
    check_caption_size(len(text))
    if several:
        return "\n".join(filter(None, map(clean_caption, text.split("\n")))) or None
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split())) or None


def encoding_advice(source: int) -> str:
    """The other remedy for a source's text that cannot be decoded, besides saving it as UTF-8."""
    return (
        f"If all of the source's text files have one other encoding, name it in data.sources.{source}.encoding, "
        "such as cp1252, cp1251, gbk, shift_jis or utf-16-le."
    )


def check_caption_size(size: int) -> None:
    if size > MAX_CAPTION_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CAPTION_BYTES >> 10} KiB")
