import io
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

from trainer.concurrency import map_ahead
from trainer.storage.base import FileInfo, Location, StorageRefusal, is_hidden
from trainer.storage.calls import PARALLEL_READS, Caller, seconds_to_transfer

_BUFFER_BYTES = 8 << 20
_LONGEST_LISTING_SECONDS = 6 * 3600
# What the stores call a file's version and its time, the most exact first.
_VERSIONS = ("ETag", "etag", "blob_id", "generation", "md5Hash", "Content-MD5")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "Last-Modified", "created")


@dataclass(frozen=True)
class RemoteLocation(Location):
    caller: Caller
    path: str
    """The path as the fsspec file system names it."""
    url: str
    """The URL without credentials."""
    parallel_reads = PARALLEL_READS

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative: str) -> Self:
        folder, mark, query = self.path.partition("?") if self.url.startswith("http") else (self.path, "", "")
        return replace(self, path=f"{folder.rstrip('/')}/{relative}{mark}{query}", url=f"{self.url}/{relative}")

    @property
    def address(self) -> str:
        return self.url

    def info(self) -> FileInfo | None:
        details = self._details()
        return _file_info(self.url.rpartition("/")[2], details) if details and details["type"] == "file" else None

    def exists(self) -> bool:
        return self._details() is not None

    def files(self) -> list[FileInfo]:
        return sorted(file for file in self._all_files() if not any(map(is_hidden, file.path.split("/"))))

    def open(self) -> BinaryIO:
        if (info := self.info()) is None:
            raise FileNotFoundError(self.url)
        return io.BufferedReader(_RangeReader(self, info.size), _BUFFER_BYTES)

    def read(self) -> bytes:
        without_head_request = {"max_concurrency": 1} if self.caller.is_s3 else {}
        return self._call("read", "cat_file", **without_head_request)

    def read_range(self, start: int, size: int) -> bytes:
        if size == 0:  # some servers would send the whole file
            return b""
        try:
            data = self._call(
                "read", "cat_file", start=start, end=start + size, extra_seconds=seconds_to_transfer(size)
            )
        except StorageRefusal:
            if (info := self.info()) and info.size <= start:  # a range past the end is an error in HTTP
                return b""
            raise
        return data[start : start + size] if len(data) > size else data  # a plain web server ignores ranges

    def write(self, data: bytes) -> None:
        # Not `open("wb")`, which publishes what it has when an exception ends it.
        self._put(len(data), "pipe_file", self.path, data)

    def upload(self, file: Path) -> None:
        self._put(file.stat().st_size, "put_file", str(file), self.path)

    def remove(self) -> None:
        files = [self] if self.info() else [self / file.path for file in self._all_files()]
        list(map_ahead(RemoteLocation._remove_file, files, threads=self.parallel_reads))

    def draft(self) -> Self:
        return self

    def publish(self, draft: Self) -> None:
        pass

    def _call(self, action: str, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.caller.call(f"{action} {self}", method, self.path, *args, **kwargs)
        except FileNotFoundError:
            raise FileNotFoundError(f"{self} does not exist") from None

    def _details(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return self._call("look up", "info")
        return None

    def _all_files(self) -> list[FileInfo]:
        # A listing takes one request for each thousand files. On S3, each of those has a deadline of its own.
        seconds = _LONGEST_LISTING_SECONDS if self.caller.is_s3 else self.caller.deadlines.patience
        try:
            found = self._call("list", "find", detail=True, extra_seconds=seconds)
        except FileNotFoundError:
            return []
        prefix = f"{self.path.rstrip('/')}/".lstrip("/")
        return [
            _file_info(name.lstrip("/").removeprefix(prefix), details)
            for name, details in found.items()
            if name.lstrip("/").startswith(prefix) and not name.endswith("/")
        ]

    def _put(self, size: int, method: str, *args: object) -> None:
        put = partial(self.caller.call, f"write {self}", method, *args, extra_seconds=seconds_to_transfer(size))
        try:
            put()
        except FileNotFoundError:
            if self.caller.is_s3:
                raise StorageRefusal(f"Cannot write {self}: its bucket does not exist. Create it first.") from None
            self.caller.call(f"write {self}", "makedirs", self.path.rpartition("/")[0], exist_ok=True)
            put()

    def _remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self._call("remove", "rm_file")


class _RangeReader(io.RawIOBase):
    """A file read by ranges, so that a long read survives an outage like any other call."""

    def __init__(self, location: RemoteLocation, size: int) -> None:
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


def _file_info(path: str, details: dict[str, Any]) -> FileInfo:
    version, time = (next(filter(None, map(details.get, keys)), None) for keys in (_VERSIONS, _TIMES))
    if isinstance(time, str):
        with suppress(ValueError):
            time = datetime.fromisoformat(time)
    seconds = time.timestamp() if isinstance(time, datetime) else time
    size = details["size"] or 0
    # With nothing to tell versions apart, a file always counts as changed and as new.
    stamp = f"{size}-{version or seconds or uuid.uuid4().hex}"
    return FileInfo(path, size, stamp, seconds if isinstance(seconds, int | float) else float("inf"))
