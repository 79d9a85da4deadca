"""Content hashes. They are stored in caches and checkpoints, so they must never change."""

import hashlib
import json
from collections.abc import Iterable, Iterator

LENGTH = 32  # hex digits of SHA-256 that are kept
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:LENGTH]


def digest_stream(blocks: Iterable[bytes]) -> str:
    """The same hash as `digest_bytes` gives for the blocks joined, without holding them all in memory."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()[:LENGTH]


def digest_values(*values: object) -> str:
    """Hash JSON values, whatever the order of their mappings' keys."""
    return digest_bytes(_as_json(values).encode())


def digest_list(items: Iterable[object]) -> str:
    """The same hash as `digest_values(list(items))`, without holding all the items in memory."""

    def json_blocks() -> Iterator[bytes]:
        yield b"[["
        separator = ""
        for item in items:
            yield (separator + _as_json(item)).encode()
            separator = ","
        yield b"]]"

    return digest_stream(json_blocks())
