"""Reads and copies that count as progress for as long as bytes move."""

import io
import shutil
from typing import IO, Any, BinaryIO

from trainer.base import activity
from trainer.storage.base import Location

_BLOCK_BYTES = 1 << 20


class ProgressReader(io.BufferedIOBase):
    """A seekable stream whose every read is progress."""

    def __init__(self, stream: IO[bytes]) -> None:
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


class RangeReader(io.RawIOBase):
    """A file read by ranges, so that a long read survives an outage like any other call."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._location.read_range(self._position, max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def copy_stream(source: BinaryIO, target: BinaryIO) -> None:
    shutil.copyfileobj(ProgressReader(source), target, _BLOCK_BYTES)
