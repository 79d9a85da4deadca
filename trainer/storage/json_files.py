"""The two forms in which JSON is stored: an object that holds its own checksum, and a log with a line for each step."""

import json
import logging
import math
import time
from collections.abc import Mapping
from types import UnionType
from typing import Any

from trainer.base.digests import digest_values
from trainer.base.text import count
from trainer.storage import LocalLocation, Location, StorageError

log = logging.getLogger(__name__)

_LINE_START = b'{"step": '

Line = dict[str, Any]
Fields = Mapping[str, type | UnionType]
"""The types of the fields that each line of a log has, besides `step` and `time`."""


def encode_with_checksum(values: Mapping[str, Any], *, indent: int | None = None) -> bytes:
    """The values as a JSON object, with a last key `checksum` that covers all the others."""
    return json.dumps({**values, "checksum": digest_values(values)}, indent=indent).encode()


def has_valid_checksum(stored: Mapping[str, Any]) -> bool:
    """Whether a parsed object is still what `encode_with_checksum` wrote. False if it has no checksum."""
    return bool(stored.get("checksum") == digest_values(without_checksum(stored)))


def without_checksum(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key != "checksum"}


def read_lines(file: Location, fields: Fields) -> list[Line]:
    try:
        parsed = (_parse(text, fields) for text in _read(file).splitlines())
        return [line for line in parsed if line]
    except StorageError:  # `Lines` reports it
        return []


class Lines:
    """`add` changes only the memory, and another thread may `store`."""

    def __init__(self, file: Location, fields: Fields, resume_from: float = math.inf) -> None:
        """Drops the lines of steps that are about to be run again."""
        self.file, self._is_readable = file, True
        try:
            stored = _read(file)
        except StorageError as error:
            log.warning("This run adds nothing to %s. %s", file, error)
            stored, self._is_readable = b"", False
        self.lines: list[Line] = []
        self._text = bytearray()
        unreadable = 0
        for text in stored.splitlines(keepends=True):
            line = _parse(text, fields)
            if line and line["step"] <= resume_from:
                self.lines.append(line)
                self._text += _encode(line)
            elif not line and not _was_cut_off(text):  # it may be the user's, or another program's
                unreadable += 1
                self._text += text.removesuffix(b"\n") + b"\n"
        if unreadable:
            log.warning("Passing over %s of %s, but keeping the text.", count(unreadable, "unreadable line"), file)
        self._stored = len(stored) if self._text == stored else None

    def add(self, **values: object) -> None:
        line = {key: None if _is_not_finite(value) else value for key, value in values.items()}
        self.lines.append(line := line | {"time": round(time.time(), 3)})
        self._text += _encode(line)

    def store(self) -> None:
        """Bring the file up to date. After a failure, the next call writes it whole."""
        stored, length = self._stored, len(self._text)
        if stored == length or not self._is_readable:
            return
        self._stored = None
        if stored and isinstance(self.file, LocalLocation):
            self.file.append(bytes(self._text[stored:length]))
        else:
            self.file.write(bytes(self._text[:length]))
        self._stored = length


def _read(file: Location) -> bytes:
    return file.read() if file.info() else b""


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _was_cut_off(text: bytes) -> bool:
    """Whether this is the start of one of our own lines, which a crash or a full disk kept from being finished."""
    is_ours = _LINE_START.startswith(text[: len(_LINE_START)])
    return is_ours and not text.endswith(b"\n")


def _parse(text: bytes, fields: Fields) -> Line | None:
    """The line's values, or None unless it is a JSON object with all the fields."""
    kinds: Fields = {"step": int, "time": int | float, **fields}
    try:
        line: Line = json.loads(text)
        return line if all(isinstance(line[key], kind) for key, kind in kinds.items()) else None
    except (KeyError, RecursionError, TypeError, ValueError):
        return None
