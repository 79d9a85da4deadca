"""S3's uploads and listings, request by request.

s3fs makes each of them one call, which shows no progress and starts again from zero when one request fails. boto3's
`upload_fileobj` does retry each part, but by a count instead of `storage.patience`, and on threads that hold up
the exit.
"""

import asyncio
import io
import math
import mimetypes
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, BinaryIO

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.storage.retries import StoreClient

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 8
_PAGE_KEYS = 1000
_ASSEMBLED_BYTES_PER_SECOND = 50e6  # some stores copy the parts into one object before they answer
_ABORT_SECONDS = 2
_POLL_SECONDS = 0.25


def list_objects(client: StoreClient, action: str, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The path and details of each object below `folder`."""
    bucket, key, _ = client.filesystem.split_path(folder.rstrip("/"))
    prefix = f"{key}/" if key else ""
    request = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": _PAGE_KEYS}
    while True:
        page = client.call(action, "call_s3", "list_objects_v2", **request)
        for item in page.get("Contents", []):
            yield f"{bucket}/{item['Key']}", item | {"size": item["Size"]}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


class Upload:
    """One object's upload. It appears whole or not at all."""

    def __init__(self, client: StoreClient, action: str, path: str) -> None:
        bucket, key, _ = client.filesystem.split_path(path)
        self._client = client
        self._action = action
        self._target = {"Bucket": bucket, "Key": key}
        self._content_type = mimetypes.guess_type(key)[0] or "application/octet-stream"

    def send(self, stream: BinaryIO, size: int) -> None:
        """Upload the stream's `size` bytes. Raises FileNotFoundError if there is no such bucket."""
        if size <= PART_BYTES:
            self._send_bytes("put_object", stream.read(), ContentType=self._content_type)
            return
        try:
            self._send_in_parts(stream, size)
        except FileNotFoundError:  # the store no longer knows the upload, as after its restart
            stream.seek(0)
            self._send_in_parts(stream, size)

    def _send_in_parts(self, stream: BinaryIO, size: int) -> None:
        call = partial(self._client.call, self._action, "call_s3", **self._target)
        upload_id = call("create_multipart_upload", ContentType=self._content_type)["UploadId"]
        part_bytes = max(PART_BYTES, math.ceil(size / _MAX_PARTS))
        try:
            parts = self._send_parts(upload_id, stream, part_bytes)
            seconds = size / _ASSEMBLED_BYTES_PER_SECOND
            call(
                "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts}, extra_seconds=seconds
            )
        except BaseException:
            with suppress(Exception):  # parts that are left behind are billed, but harm nothing
                abort = partial(self._client.filesystem.call_s3, "abort_multipart_upload", **self._target)
                abort(UploadId=upload_id, timeout=_ABORT_SECONDS)
            raise

    def _send_parts(self, upload_id: str, stream: BinaryIO, part_bytes: int) -> list[dict[str, object]]:
        """Send the stream's parts, a few at a time. Returns the list of parts that completes the upload."""
        sent = []
        pending: deque[Future[dict[str, object]]] = deque()
        for number, data in enumerate(iter(lambda: stream.read(part_bytes), b""), start=1):
            # Not a pool, whose threads would hold up the exit for as long as they retry.
            pending.append(Background().submit(copy_context().run, self._send_part, upload_id, number, data))
            if len(pending) == _PARALLEL_PARTS:
                sent.append(pending.popleft().result())
        return sent + [part.result() for part in pending]

    def _send_part(self, upload_id: str, number: int, data: bytes) -> dict[str, object]:
        answer = self._send_bytes("upload_part", data, UploadId=upload_id, PartNumber=number)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def _send_bytes(self, method: str, data: bytes, **request: object) -> Any:
        filesystem = self._client.filesystem

        def attempt(seconds: float) -> Any:
            body = _CountingBody(data)
            # In fsspec, the leading underscore marks a method's asynchronous form.
            sending = filesystem._call_s3(method, Body=body, **self._target, **request)
            answer = asyncio.run_coroutine_threadsafe(sending, filesystem.loop)
            return _result_while_moving(answer, lambda: body.bytes_read, seconds)

        return self._client.retry(self._action, attempt)


class _CountingBody(io.BytesIO):
    """A request's body. The client reads it as fast as the link takes it, so `bytes_read` shows the progress."""

    bytes_read = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def _result_while_moving(answer: Future[Any], bytes_sent: Callable[[], int], seconds: float) -> Any:
    """Wait for the answer while bytes are sent, however slowly. Raises TimeoutError after `seconds` without any."""
    idle_seconds = 0.0
    bytes_seen = 0
    try:
        while not wait([answer], _POLL_SECONDS).done:
            idle_seconds += _POLL_SECONDS
            if bytes_sent() > bytes_seen:
                bytes_seen = bytes_sent()
                idle_seconds = 0.0
                activity.note_transfer()
            elif idle_seconds >= seconds:
                raise TimeoutError
        return answer.result()
    finally:
        answer.cancel()
