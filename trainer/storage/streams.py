"""Reads and copies that count as progress for as long as bytes move."""

import io
import shutil
from typing import BinaryIO

from trainer import activity

_BLOCK_BYTES = 1 << 20


class ProgressReader(io.BufferedIOBase):
    """A seekable stream whose every read is progress."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        data = self._stream.read(-1 if size is None else size)
        activity.note_transfer()
        return data


def copy_stream(source: BinaryIO, target: BinaryIO) -> None:
    shutil.copyfileobj(ProgressReader(source), target, _BLOCK_BYTES)
