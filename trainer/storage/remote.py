import io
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
from trainer.storage.base import FileInfo, Location, StorageRefusal, is_hidden
from trainer.storage.calls import PARALLEL_READS, Caller, seconds_to_transfer
from trainer.storage.disk_errors import explaining
from trainer.storage.streams import RangeReader

BLOCK_BYTES = 8 << 20
_PARALLEL_BLOCKS = 4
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
        return io.BufferedReader(RangeReader(self, info.size), BLOCK_BYTES)

    def read(self) -> bytes:
        """Reads block by block, so that each is progress and is retried alone. A small file takes one request."""
        if len(first := self._fetch(0, BLOCK_BYTES)) != BLOCK_BYTES:  # more, if the server ignores ranges
            return first
        if (info := self.info()) is None or info.size < BLOCK_BYTES:  # a web server need not state the size
            return self._call("read", "cat_file", extra_seconds=self.caller.deadlines.patience)
        data = io.BytesIO()
        data.write(first)
        starts = range(BLOCK_BYTES, info.size, BLOCK_BYTES)
        data.writelines(map_ahead(partial(self.read_range, size=BLOCK_BYTES), starts, threads=_PARALLEL_BLOCKS))
        return data.getvalue()

    def read_range(self, start: int, size: int) -> bytes:
        if size == 0:  # some servers would send the whole file
            return b""
        data = self._fetch(start, size, seconds_to_transfer(size))
        return data[start : start + size] if len(data) > size else data  # a plain web server ignores ranges

    def write(self, data: bytes) -> None:
        if self.caller.is_s3:
            self._upload_to_s3(io.BytesIO(data), len(data))
        else:  # not `open("wb")`, which publishes what it has when an exception ends it
            self._put(len(data), "pipe_file", self.path, data)

    def upload(self, file: Path) -> None:
        with explaining("read", file), file.open("rb") as stream:
            if self.caller.is_s3:
                self._upload_to_s3(stream, file.stat().st_size)
            else:
                progress = Callback(hooks={"progress": lambda *_, **__: activity.note_transfer()})
                self._put(file.stat().st_size, "put_file", str(file), self.path, callback=progress)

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

    def _fetch(self, start: int, size: int, extra_seconds: float = 0) -> bytes:
        try:
            return self._call("read", "cat_file", start=start, end=start + size, extra_seconds=extra_seconds)
        except StorageRefusal:
            with suppress(StorageRefusal):
                if (info := self.info()) and info.size <= start:  # a range past the end is an error in HTTP
                    return b""
            raise

    def _all_files(self) -> list[FileInfo]:
        prefix = f"{self.path.rstrip('/')}/".lstrip("/")
        try:
            return [
                _file_info(name.lstrip("/").removeprefix(prefix), details)
                for name, details in self._listing()
                if name.lstrip("/").startswith(prefix) and not name.endswith("/")
            ]
        except FileNotFoundError:
            return []

    def _listing(self) -> Iterable[tuple[str, dict[str, Any]]]:
        if self.caller.is_s3:
            return s3.list_objects(self.caller, f"list {self}", self.path)
        return self._call("list", "find", detail=True, extra_seconds=self.caller.deadlines.patience).items()

    def _upload_to_s3(self, stream: BinaryIO, size: int) -> None:
        try:
            s3.Upload(self.caller, f"write {self}", self.path).send(stream, size)
        except FileNotFoundError:
            raise StorageRefusal(f"Cannot write {self}: its bucket does not exist. Create it first.") from None

    def _put(self, size: int, method: str, *args: object, **options: Any) -> None:
        call = partial(self.caller.call, f"write {self}")
        put = partial(call, method, *args, extra_seconds=seconds_to_transfer(size), **options)
        try:
            put()
        except FileNotFoundError:
            try:
                call("makedirs", self.path.rpartition("/")[0], exist_ok=True)
                put()
            except FileNotFoundError:
                raise StorageRefusal(f"Cannot write {self}: its bucket or folder does not exist. Create it.") from None

    def _remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self._call("remove", "rm_file")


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
