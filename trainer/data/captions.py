"""Normalising captions, so that the text is the same however its file was saved."""

import re
import unicodedata
from typing import NamedTuple, Self

from trainer.config import Config
from trainer.data.transcript import TranscribedLogger
from trainer.text import Decoded, count, decode, name_some

log = TranscribedLogger(__name__)

MAX_CAPTION_BYTES = 256 << 10
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # a captioner's redirected output may hold colours
_MAX_WORDS_PER_TAG = 3  # on average; the lines of wrapped prose are longer


class Caption(NamedTuple):
    text: str | None
    assumed_encoding: str | None = None


class CaptionReader(NamedTuple):
    """The settings that decide which caption a source's bytes give. Its methods raise ValueError for a bad one."""

    several: bool = False
    encoding: str | None = None
    has_tags: bool = False

    @classmethod
    def of(cls, config: Config, index: int) -> Self:
        source, captions = config.data.sources[index], config.captions
        return cls(source.several_captions, source.encoding, captions.shuffle_tags or captions.tag_dropout > 0)

    def read(self, value: object, column: str = "") -> Caption:
        """The caption in a file's bytes, a table's cell or a JSON value."""
        text, assumed = self._text(value, column)
        _check_size(len(text))
        text = _TERMINAL_CODE.sub("", text)
        if self.has_tags and not self.several and "\n" in text.strip():
            tags = [tag for tag in map(str.strip, re.split(r"[,\n]", text)) if tag]
            text = ", ".join(tags) if len(text.split()) <= _MAX_WORDS_PER_TAG * len(tags) else text
        return Caption(clean_caption(text, self.several), assumed)

    def _text(self, value: object, column: str) -> Decoded:
        """A list of tags is joined. A list of captions gives lines, or its first."""
        if isinstance(value, list):
            are_tags = "tag" in column.lower()
            items = [self._text(item, "") for item in (value if are_tags or self.several else value[:1])]
            text = (", " if are_tags else "\n").join(" ".join(item.text.split()) for item in items)
            return Decoded(text, next((item.assumed for item in items if item.assumed), None))
        if isinstance(value, bytes):
            _check_size(len(value))
            return decode(value, self.encoding)
        if isinstance(value, dict):
            raise ValueError(f"a caption should be text, not an object with the keys {', '.join(map(str, value))[:80]}")
        is_absent = value is None or value != value  # pandas writes NaN for an empty cell
        return Decoded("" if is_absent else str(value).encode(errors="replace").decode())


def clean_caption(text: str, several: bool = False) -> str | None:
    """Collapse white space, keeping line breaks if there are `several` captions. Returns None for a blank caption."""
    _check_size(len(text))
    if several:
        return "\n".join(filter(None, map(clean_caption, text.split("\n")))) or None
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split())) or None


def warn_of_encoding(source: int, assumed: str, files: list[str]) -> None:
    log.warning(
        "Assumed %s for %s, not marked as Unicode: %s. If that is right, set data.sources.%d.encoding=%s; "
        "otherwise name the right one, such as shift_jis, gbk or cp1251.",
        *(assumed, count(len(files), "file"), name_some(files, 3), source, assumed.lower()),
    )


def _check_size(size: int) -> None:
    if size > MAX_CAPTION_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CAPTION_BYTES >> 10} KiB")
