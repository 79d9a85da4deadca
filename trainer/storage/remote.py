"""Files at a URL, through any of fsspec's file systems.

A long transfer is cut into requests, each of which is retried alone and counts as progress: the blocks of a download,
and on S3 the parts of an upload and the pages of a listing. Other stores retry an upload or a listing whole.
"""

import io
import math
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

from fsspec import Callback

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.storage import s3
from trainer.storage.errors import StorageRefusal, explaining
from trainer.storage.location import FileInfo, Location, RangeReader, is_hidden
from trainer.storage.retries import PARALLEL_READS, StoreClient, seconds_to_transfer

BLOCK_BYTES = 8 << 20
_PARALLEL_BLOCKS = 4
# What the stores call a file's version and its time, the most exact first.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "generation", "md5Hash", "Content-MD5")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "updated", "Last-Modified", "created")


@dataclass(frozen=True)
class RemoteLocation(Location):
    client: StoreClient
    path: str
    """The path as the fsspec file system names it."""
    url: str
    """The URL without credentials."""
    parallel_reads = PARALLEL_READS

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative: str) -> Self:
        if self.url.startswith("http") and "?" in self.path:  # a signed query stays at the end
            folder, _, query = self.path.partition("?")
            path = f"{folder.rstrip('/')}/{relative}?{query}"
        else:
            path = f"{self.path.rstrip('/')}/{relative}"
        return replace(self, path=path, url=f"{self.url}/{relative}")

    @property
    def address(self) -> str:
        return self.url

    def info(self) -> FileInfo | None:
        details = self._details()
        if not details or details["type"] != "file":
            return None
        name = self.url.rpartition("/")[2]
        return _file_info(name, details)

    def exists(self) -> bool:
        return self._details() is not None

    def files(self) -> list[FileInfo]:
        return sorted(file for file in self._all_files() if not any(map(is_hidden, file.path.split("/"))))

    def open(self) -> BinaryIO:
        info = self.info()
        if info is None:
            raise FileNotFoundError(self.url)
        return io.BufferedReader(RangeReader(self, info.size), BLOCK_BYTES)

    def read(self) -> bytes:
        """Read the file in blocks, each of which is progress and is retried alone. A small file takes one request."""
        first_block = self._fetch(0, BLOCK_BYTES)
        if len(first_block) != BLOCK_BYTES:  # the file is shorter, or the server ignores ranges and has sent all of it
            return first_block
        info = self.info()
        if info is None or info.size < BLOCK_BYTES:  # a web server need not state the size
            return self._call("read", "cat_file", extra_seconds=self.client.deadlines.patience)
        data = io.BytesIO()
        data.write(first_block)
        starts = range(BLOCK_BYTES, info.size, BLOCK_BYTES)
        data.writelines(map_ahead(partial(self.read_range, size=BLOCK_BYTES), starts, threads=_PARALLEL_BLOCKS))
        return data.getvalue()

    def read_range(self, start: int, size: int) -> bytes:
        if size == 0:  # some servers would send the whole file
            return b""
        data = self._fetch(start, size, seconds_to_transfer(size))
        if len(data) > size:  # a plain web server ignores ranges
            return data[start : start + size]
        return data

    def write(self, data: bytes) -> None:
        self._check_guard()
        if self.client.is_s3:
            self._upload_to_s3(io.BytesIO(data), len(data))
        else:  # not `open("wb")`, which publishes what it has when an exception ends it
            self._put(len(data), "pipe_file", self.path, data)

    def upload(self, file: Path) -> None:
        self._check_guard()
        with explaining("read", file), file.open("rb") as stream:
            if self.client.is_s3:
                self._upload_to_s3(stream, file.stat().st_size)
            else:
                progress = Callback(hooks={"progress": lambda *_, **__: activity.note_transfer()})
                self._put(file.stat().st_size, "put_file", str(file), self.path, callback=progress)

    def remove(self) -> None:
        self._check_guard()
        files = [self] if self.info() else [self / file.path for file in self._all_files()]
        list(map_ahead(RemoteLocation._remove_file, files, threads=self.parallel_reads))

    def draft(self) -> Self:
        return self

    def publish(self, draft: Self) -> None:
        """Nothing is left to do, since the draft is the folder itself."""

    def _call(self, action: str, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.client.call(f"{action} {self}", method, self.path, *args, **kwargs)
        except FileNotFoundError:
            raise FileNotFoundError(f"{self} does not exist") from None

    def _details(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return self._call("look up", "info")
        return None

    def _fetch(self, start: int, size: int, extra_seconds: float = 0) -> bytes:
        try:
            return self._call("read", "cat_file", start=start, end=start + size, extra_seconds=extra_seconds)
        except StorageRefusal:
            with suppress(StorageRefusal):
                info = self.info()
                if info and info.size <= start:  # a range past the end is an error in HTTP
                    return b""
            raise

    def _all_files(self) -> list[FileInfo]:
        prefix = f"{self.path.rstrip('/')}/".lstrip("/")
        files = []
        try:
            for name, details in self._listing():
                path = name.lstrip("/")
                if path.startswith(prefix) and not name.endswith("/"):
                    files.append(_file_info(path.removeprefix(prefix), details))
        except FileNotFoundError:
            return []
        return files

    def _listing(self) -> Iterable[tuple[str, dict[str, Any]]]:
        if self.client.is_s3:
            return s3.list_objects(self.client, f"list {self}", self.path)
        return self._call("list", "find", detail=True, extra_seconds=self.client.deadlines.patience).items()

    def _upload_to_s3(self, stream: BinaryIO, size: int) -> None:
        try:
            s3.Upload(self.client, f"write {self}", self.path).send(stream, size)
        except FileNotFoundError:
            raise StorageRefusal(f"Cannot write {self}: its bucket does not exist. Create it first.") from None

    def _put(self, size: int, method: str, *args: object, **options: Any) -> None:
        """Write through that method of the file system, and make the folder first where the file system needs one."""
        action = f"write {self}"

        def put() -> None:
            self.client.call(action, method, *args, extra_seconds=seconds_to_transfer(size), **options)

        try:
            put()
        except FileNotFoundError:
            try:
                self.client.call(action, "makedirs", self.path.rpartition("/")[0], exist_ok=True)
                put()
            except FileNotFoundError:
                raise StorageRefusal(f"Cannot write {self}: its bucket or folder does not exist. Create it.") from None

    def _remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self._call("remove", "rm_file")


def _file_info(path: str, details: dict[str, Any]) -> FileInfo:
    version = _first_value(details, _VERSION_KEYS)
    time = _first_value(details, _TIME_KEYS)
    if isinstance(time, str):
        with suppress(ValueError):
            time = datetime.fromisoformat(time)
    seconds = time.timestamp() if isinstance(time, datetime) else time
    size = details["size"] or 0
    # With nothing to tell versions apart, a file always counts as changed and as new.
    stamp = f"{size}-{version or seconds or uuid.uuid4().hex}"
    modified = seconds if isinstance(seconds, int | float) else math.inf
    return FileInfo(path, size, stamp, modified)


def _first_value(details: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((details[key] for key in keys if details.get(key)), None)
