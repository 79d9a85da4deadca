"""A lock for one host, so that only one of its ranks downloads or unpacks a file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from trainer import activity
from trainer.digests import digest_values


def assets_folder() -> Path:
    """A folder beside the hub's downloads, so that HF_HOME moves both."""
    return Path(constants.HF_ASSETS_CACHE, "steadytune")


@contextmanager
def host_lock(*what: str) -> Iterator[None]:
    """Hold the lock named by `what`. The hub has its own locks, but a rank that waits for those looks stuck."""
    with ExitStack() as held:
        with activity.waiting(), suppress(OSError):  # a cluster's shared downloads may be read-only
            held.enter_context(FileLock(assets_folder() / "locks" / digest_values(*what)))
        yield
