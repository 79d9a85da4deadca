"""Content hashes. They are stored in caches and checkpoints, so they must never change."""

import hashlib
import json
from collections.abc import Iterable
from itertools import chain

LENGTH = 32  # hex digits of SHA-256 that are kept
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:LENGTH]


def digest_stream(blocks: Iterable[bytes]) -> str:
    """The `digest_bytes` of the blocks joined."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()[:LENGTH]


def digest_values(*values: object) -> str:
    """Hash JSON values, whatever the order of their mappings' keys."""
    return digest_bytes(_as_json(values).encode())


def digest_list(items: Iterable[object]) -> str:
    """The `digest_values` of a list, without building it."""
    texts = (f"{',' * bool(number)}{_as_json(item)}" for number, item in enumerate(items))
    return digest_stream(map(str.encode, chain(["[["], texts, ["]]"])))
