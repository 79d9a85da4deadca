"""JSON Lines logs, which a resume truncates to its step. Damage to a log costs only the damaged lines."""

import json
import logging
import math
import time
from collections.abc import Mapping
from types import UnionType
from typing import Any

from trainer.storage import LocalLocation, Location, StorageError

log = logging.getLogger(__name__)

Line = dict[str, Any]
Fields = Mapping[str, type | UnionType]
"""The types of the fields that each line of a log has, besides `step` and `time`."""


def read_lines(file: Location, fields: Fields) -> list[Line]:
    try:
        return _parse(_read(file), fields)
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
        intact = _parse(stored, fields)
        if len(intact) < stored.count(b"\n"):  # a last line without an end was only cut off by a crash
            log.warning("Dropping the damaged lines of %s.", file)
        self.lines = [line for line in intact if line["step"] <= resume_from]
        self._text = bytearray().join(map(_encode, self.lines))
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


def _parse(data: bytes, fields: Fields) -> list[Line]:
    kinds: Fields = {"step": int, "time": int | float, **fields}
    lines = []
    for text in data.splitlines():
        try:
            line = json.loads(text)
            if all(isinstance(line[key], kind) for key, kind in kinds.items()):
                lines.append(line)
        except (KeyError, RecursionError, TypeError, ValueError):
            continue
    return lines
