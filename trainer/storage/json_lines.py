"""JSON Lines logs, which a resume truncates to its step."""

import json
import math
import time
from concurrent.futures import Future
from typing import Any

from trainer.concurrency import Background
from trainer.storage import LocalLocation, Location

Line = dict[str, Any]


def read_lines(file: Location) -> list[Line]:
    parsed = map(_parse, file.read().splitlines() if file.info() else ())
    return [line for line in parsed if line]


class Lines:
    def __init__(self, file: Location, resume_from: float = math.inf) -> None:
        """Drops the lines of steps that are about to be run again."""
        self._file, self._uploader = file, Background()
        self._upload: Future[None] | None = None
        self.lines = [line for line in read_lines(file) if line["step"] <= resume_from]
        self._text, self._stored = bytearray().join(map(_encode, self.lines)), 0
        if file.info():
            self._store()

    def add(self, **values: object) -> None:
        line = {key: None if _is_not_finite(value) else value for key, value in values.items()}
        self.lines.append(line := line | {"time": round(time.time(), 3)})
        if isinstance(self._file, LocalLocation):
            self._file.append(_encode(line))
        else:  # a store cannot append, and training should not wait for it
            self._text += _encode(line)
            if self._upload is None or self._upload.done():
                self._upload = self._uploader.submit(self._store_until_current)

    def flush(self) -> None:
        if self._upload:
            self._upload.result()
        self._store_until_current()

    def _store(self) -> None:
        text = bytes(self._text)
        self._file.write(text)
        self._stored = len(text)

    def _store_until_current(self) -> None:
        while self._stored < len(self._text):
            self._store()


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
        return line if isinstance(line["step"], int) else None
    except (KeyError, TypeError, ValueError):  # cut off by a crash
        return None
