"""Work that a host's ranks would all do at once, done by the first and found done by the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from filelock import FileLock

from trainer import activity
from trainer.digests import digest_values


def workshop(name: str) -> Path:
    """A folder beside the hub's downloads, so that HF_HOME moves both."""
    return huggingface_hub.cached_assets_path("steadytune", "models", name)


@contextmanager
def in_turn(*what: str) -> Iterator[None]:
    """The hub has locks of its own, but a rank that waits for one of those looks stuck."""
    lock = FileLock(workshop("locks") / digest_values(*what))
    with activity.waiting():
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
