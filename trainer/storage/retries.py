"""Timeouts and retries for calls over the network. No call waits for ever, and none fails for a short outage."""

import errno
import json
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import Any, NamedTuple

import fsspec
import huggingface_hub
import tenacity

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.errors import UsageError
from trainer.base.redaction import without_secrets
from trainer.storage.errors import StorageError, StorageRefusal

log = logging.getLogger(__name__)

PARALLEL_READS = 32
_SLOWEST_BYTES_PER_SECOND = 1e6
_SECONDS_BETWEEN_WARNINGS = 60
_ANSWER_SECONDS = 60  # for the hub's API
_TRANSIENT_STATUSES = (408, 409, 429)
_PUBLIC_PROTOCOLS = ("hf", "http", "https")

_LONGEST_PAUSE_SECONDS = 5
# The pause doubles from 0.1 s. Half of it is random, so that the ranks do not all come back at once.
_HALF_PAUSE = {"multiplier": 0.05, "max": _LONGEST_PAUSE_SECONDS / 2}
_BACKOFF = tenacity.wait_exponential(**_HALF_PAUSE) + tenacity.wait_random_exponential(**_HALF_PAUSE)


class Deadlines(NamedTuple):
    timeout: float
    """The seconds for a call's first attempt. Each attempt that times out doubles them for the next."""
    patience: float
    """The seconds from the beginning of an outage until its calls are given up."""


class _TransientError(Exception):
    """An attempt has failed, and another may succeed."""


class StoreClient:
    """An fsspec file system whose every call has a timeout, and is retried for as long as an outage is tolerated."""

    def __init__(self, url: str, options: Mapping[str, Any], deadlines: Deadlines) -> None:
        self.deadlines = deadlines
        self.is_s3 = url.startswith(("s3://", "s3a://"))
        self._options = options
        self._outage_began: float | None = None
        self._last_failure = -math.inf
        self._last_warning = -math.inf

        # A cached listing hides what other jobs write. Only a commit on the hub never changes.
        is_immutable = bool(re.match(r"hf://.*@[0-9a-f]{40}", url))
        settings = {"use_listings_cache": is_immutable, "skip_instance_cache": True, **options}
        if url.startswith(("http://", "https://")):
            settings["encoded"] = True  # or a signed query is quoted a second time
        if self.is_s3:
            settings["config_kwargs"] = _botocore_config(settings, deadlines.timeout)

        connect = partial(fsspec.url_to_fs, url, **settings)
        try:
            self.filesystem, self.root = self.retry(f"open {without_secrets(url)}", partial(_call_in_time, connect))
        except ImportError as error:
            remedy = 'Run `pip install s3fs` (the extra "s3").' if self.is_s3 else str(error)
            raise UsageError(f"{without_secrets(url)} needs a package that is not installed. {remedy}") from None
        if self.is_s3:
            self.filesystem.retries = 1

    def call(self, action: str, method: str, *args: Any, extra_seconds: float = 0, **kwargs: Any) -> Any:
        """Call a method of the file system. Raises FileNotFoundError, or a StorageError "Cannot <action>: ..."."""
        function = partial(getattr(self.filesystem, method), *args, **kwargs)
        if self.filesystem.async_impl:  # these take a timeout, and cancel their request when it ends
            return self.retry(action, lambda seconds: function(timeout=seconds), extra_seconds)
        return self.retry(action, partial(_call_in_time, function), extra_seconds)

    def retry(self, action: str, attempt: Callable[[float], Any], extra_seconds: float = 0) -> Any:
        """Call `attempt` with its timeout in seconds until it succeeds, is refused, or has failed for too long."""
        timeout = self.deadlines.timeout
        deadline = math.inf

        def attempt_once() -> Any:
            nonlocal timeout, deadline
            began = time.monotonic()
            seconds_left = max(deadline - began, 1)
            try:
                result = attempt(min(timeout, seconds_left) + extra_seconds)
            except ImportError:
                raise
            except FileNotFoundError:
                self._note_answer()
                raise
            except Exception as error:  # every file system has errors of its own, and few are an OSError
                outage_began = self._note_failure(began)
                deadline = min(deadline, outage_began + self.deadlines.patience)
                self._raise_unless_transient(error, action, deadline)
                if isinstance(error, TimeoutError | fsspec.FSTimeoutError):
                    timeout *= 2
                raise _TransientError from None
            self._note_answer()
            return result

        # tenacity's decorator would make a reference cycle, which keeps an upload's bytes in memory after it.
        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception_type(_TransientError), wait=_BACKOFF)
        return retrying(attempt_once)

    def _note_answer(self) -> None:
        self._outage_began = None
        activity.note_transfer()

    def _note_failure(self, attempt_began: float) -> float:
        """Return when the outage began. `patience` limits the whole outage, not each call that queues behind it."""
        now = time.monotonic()
        outage_began = self._outage_began
        if outage_began is None or attempt_began > self._last_failure + _LONGEST_PAUSE_SECONDS:
            outage_began = now
            self._outage_began = now
        self._last_failure = now
        return outage_began

    def _raise_unless_transient(self, error: Exception, action: str, deadline: float) -> None:
        reason = without_secrets(str(error), self._options).rstrip(".") or "no answer"
        if _is_refusal(error):
            self._outage_began = None
            raise StorageRefusal(
                f"Cannot {action}: {reason}. Check the URL, storage_options and the credentials."
            ) from None

        now = time.monotonic()
        patience = self.deadlines.patience
        if now > deadline:
            raise StorageError(
                f"Cannot {action}: {reason}. Gave up after {patience:g} s (storage.patience). "
                "What was already stored is kept, and the same command continues from there."
            ) from None
        if now > self._last_warning + _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = now
            log.warning("Cannot %s: %s. Trying again for up to %g s.", action, reason, patience)


def client_for(url: str, options: Mapping[str, Any], deadlines: Deadlines) -> StoreClient:
    """The client for this URL. It is made once in each process, since its connections do not survive a fork."""
    hashable_options = json.dumps(options_for(url, options), default=str)
    return _cached_client(url, hashable_options, deadlines, os.getpid())


@cache
def _cached_client(url: str, options: str, deadlines: Deadlines, _pid: int) -> StoreClient:
    return StoreClient(url, json.loads(options), deadlines)


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The `storage_options` for a URL: the top-level ones, then those under each prefix such as `s3://photos`."""
    chosen = {}
    if url.partition("://")[0] not in _PUBLIC_PROTOCOLS:  # a store's keys must not be sent to a web server
        chosen = {key: value for key, value in options.items() if "://" not in key}
    for prefix in sorted(key for key in options if "://" in key):
        folder = prefix if prefix.endswith("/") else f"{prefix}/"
        if f"{url}/".startswith(folder):
            chosen |= options[prefix]
    return chosen


def seconds_to_transfer(size: int) -> float:
    """The time that so many bytes take on the slowest link that is tolerated."""
    return size / _SLOWEST_BYTES_PER_SECOND


@contextmanager
def hub_timeouts(seconds: float | None = None) -> Iterator[None]:
    """Inside the block, a request to the Hugging Face hub fails once the hub has been silent for so many seconds.

    The hub's client sets a timeout on downloads, which stays, but would wait for ever for the answers of its API.
    """

    def add_timeouts(request: Any) -> None:
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {stage: timeouts[stage] or seconds or _ANSWER_SECONDS for stage in timeouts}

    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(add_timeouts)
    try:
        yield
    finally:
        hooks.remove(add_timeouts)


def _botocore_config(settings: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Our defaults for s3fs's `config_kwargs`, with the user's on top."""
    defaults = {
        # The libraries' own retries would multiply with ours: a frozen server would hold one call for minutes.
        "retries": {"total_max_attempts": 1},
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "max_pool_connections": 2 * PARALLEL_READS,
    }
    has_endpoint_option = "endpoint_url" in settings or "endpoint_url" in settings.get("client_kwargs", {})
    has_endpoint_variable = "AWS_ENDPOINT_URL" in os.environ or "AWS_ENDPOINT_URL_S3" in os.environ
    if has_endpoint_option or has_endpoint_variable:
        # R2, GCS and MinIO have refused the checksums that botocore adds by default.
        defaults["request_checksum_calculation"] = "when_required"
        defaults["response_checksum_validation"] = "when_required"
    return defaults | settings.get("config_kwargs", {})


def _call_in_time(function: Callable[[], Any], seconds: float) -> Any:
    """Call a blocking function, and raise TimeoutError after so many seconds.

    Such a call cannot be cancelled, so it is left behind on a thread that does not hold up the exit.
    """
    return Background().submit(copy_context().run, function).result(seconds)


def _is_refusal(error: Exception) -> bool:
    """Whether the call that raised this error would fail again, however long we wait."""
    status = _http_status(error)
    if status is not None:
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
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)  # httpx, aiohttp
        if status:
            return int(status)
    return None
