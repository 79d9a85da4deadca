"""Calls to an fsspec file system, each with a timeout, and retried for as long as an outage is tolerated."""

import errno
import json
import logging
import math
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import cache, partial
from typing import Any, NamedTuple

import fsspec

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.errors import UsageError
from trainer.base.redaction import without_secrets
from trainer.storage.base import StorageError, StorageRefusal
from trainer.storage.urls import options_for

log = logging.getLogger(__name__)

PARALLEL_READS = 32
_SLOWEST_BYTES_PER_SECOND = 1e6
_LONGEST_PAUSE_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 60
_TRANSIENT_STATUSES = (408, 409, 429)


class Deadlines(NamedTuple):
    timeout: float
    """Seconds for the first attempt. Each attempt that times out doubles it for the next."""
    patience: float
    """Seconds from a call's first failure until it is given up."""


class Caller:
    def __init__(self, url: str, options: Mapping[str, Any], deadlines: Deadlines) -> None:
        self._options, self.deadlines = options, deadlines
        self.is_s3 = url.startswith(("s3://", "s3a://"))
        self._outage_began: float | None = None
        self._last_failure = self._last_warning = -math.inf
        # A cached listing hides what other jobs write. Only a commit on the hub never changes.
        is_immutable = bool(re.match(r"hf://.*@[0-9a-f]{40}", url))
        settings = {"use_listings_cache": is_immutable, "skip_instance_cache": True, **options}
        if url.startswith(("http://", "https://")):
            settings["encoded"] = True  # or a signed query is quoted a second time
        if self.is_s3:
            settings = _s3_settings(settings, deadlines)
        try:
            self.filesystem, self.root = self.retry(
                f"open {without_secrets(url)}", partial(_call_with_timeout, partial(fsspec.url_to_fs, url, **settings))
            )
        except ImportError as error:
            remedy = 'Run `pip install s3fs` (the extra "s3").' if self.is_s3 else str(error)
            raise UsageError(f"{without_secrets(url)} needs a package that is not installed. {remedy}") from None
        if self.is_s3:
            self.filesystem.retries = 1

    def call(self, what: str, method: str, *args: Any, extra_seconds: float = 0, **kwargs: Any) -> Any:
        """Call a file system method. Raises FileNotFoundError, or a StorageError that begins "Cannot `what`"."""
        function = partial(getattr(self.filesystem, method), *args, **kwargs)
        if self.filesystem.async_impl:  # these take a timeout, and cancel their request when it ends
            return self.retry(what, lambda seconds: function(timeout=seconds), extra_seconds)
        return self.retry(what, partial(_call_with_timeout, function), extra_seconds)

    def retry(self, what: str, attempt: Callable[[float], Any], extra_seconds: float = 0) -> Any:
        """Call `attempt` with its timeout in seconds until it succeeds, is refused, or has failed for too long."""
        seconds, pause, deadline = self.deadlines.timeout, 0.1, math.inf
        while True:
            began = time.monotonic()
            try:
                result = attempt(min(seconds, max(deadline - began, 1)) + extra_seconds)
            except ImportError:
                raise
            except FileNotFoundError:
                self._note_answer()
                raise
            except Exception as error:  # every file system has errors of its own, and few are an OSError
                deadline = min(deadline, self._note_failure(began) + self.deadlines.patience)
                self._raise_unless_retryable(error, what, deadline)
                seconds *= 2 if isinstance(error, TimeoutError | fsspec.FSTimeoutError) else 1
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._note_answer()
                return result

    def _note_answer(self) -> None:
        self._outage_began = None
        activity.note_transfer()

    def _note_failure(self, attempt_began: float) -> float:
        """Returns when the outage began. `patience` limits all of it, not each of the calls that queue behind it."""
        now, began = time.monotonic(), self._outage_began
        if began is None or attempt_began > self._last_failure + _LONGEST_PAUSE_SECONDS:
            began = self._outage_began = now
        self._last_failure = now
        return began

    def _raise_unless_retryable(self, error: Exception, what: str, deadline: float) -> None:
        reason = without_secrets(str(error), self._options).rstrip(".") or "no answer"
        if _is_refusal(error):
            self._outage_began = None
            raise StorageRefusal(
                f"Cannot {what}: {reason}. Check the URL, storage_options and the credentials."
            ) from None
        now, patience = time.monotonic(), self.deadlines.patience
        if now > deadline:
            raise StorageError(
                f"Cannot {what}: {reason}. Gave up after {patience:g} s (storage.patience). "
                "What was already stored is kept, and the same command continues from there."
            ) from None
        if now > self._last_warning + _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = now
            log.warning("Cannot %s: %s. Trying again for up to %g s.", what, reason, patience)


def caller_for(url: str, options: Mapping[str, Any], deadlines: Deadlines) -> Caller:
    """The cached Caller for this URL and process. A client's connections do not survive a fork."""
    return _cached_caller(url, json.dumps(options_for(url, options), default=str), deadlines, os.getpid())


def seconds_to_transfer(size: int) -> float:
    return size / _SLOWEST_BYTES_PER_SECOND


@cache
def _cached_caller(url: str, options: str, deadlines: Deadlines, _process: int) -> Caller:
    return Caller(url, json.loads(options), deadlines)


def _s3_settings(settings: dict[str, Any], deadlines: Deadlines) -> dict[str, Any]:
    # The clients' own retries are off, because they multiply: a frozen server would hold one call for minutes.
    client = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": deadlines.timeout,
        "read_timeout": deadlines.timeout,
        "max_pool_connections": 2 * PARALLEL_READS,
    }
    has_own_endpoint = "endpoint_url" in {*settings, *settings.get("client_kwargs", ())}
    if has_own_endpoint or {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"} & set(os.environ):
        # R2, GCS and MinIO have refused the checksums that botocore adds by default.
        client |= {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
    return settings | {"config_kwargs": client | settings.get("config_kwargs", {})}


def _call_with_timeout(function: Callable[[], Any], seconds: float) -> Any:
    """A blocking call cannot be cancelled, so it is left behind on a thread that does not hold up the exit."""
    return Background().submit(copy_context().run, function).result(seconds)


def _is_refusal(error: Exception) -> bool:
    """Whether the same call would fail again, however long we wait."""
    if (status := _http_status(error)) is not None:
        is_slow_upload = "RequestTimeout" in str(error.__cause__)  # which S3 answers with 400
        return 300 <= status < 500 and status not in _TRANSIENT_STATUSES and not is_slow_upload
    if isinstance(error, OSError):
        return isinstance(error, PermissionError | IsADirectoryError) or error.errno in (errno.ENOSPC, errno.EROFS)
    is_setup_error = any(word in type(error).__name__ for word in ("Credentials", "ParamValidation", "ProfileNotFound"))
    return is_setup_error or isinstance(error, TypeError | ValueError | NotImplementedError)


def _http_status(error: BaseException) -> int | None:
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status := getattr(response, "status_code", None) or getattr(cause, "status", None):  # httpx, aiohttp
            return int(status)
    return None
