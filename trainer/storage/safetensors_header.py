"""The JSON header of a safetensors file. The library shows neither its offsets nor its bytes."""

import json
from typing import Any

from trainer.storage.base import Location

HEADER_START = 8  # the header's length comes first
_MAX_BYTES = 100_000_000  # safetensors' own limit


def read_header(file: Location | bytes) -> bytes:
    """The header's bytes, or none if its length is impossible. The tensors' data follows it."""
    read = file.read_range if isinstance(file, Location) else lambda start, size: file[start : start + size]
    length = int.from_bytes(read(0, HEADER_START), "little")
    return read(HEADER_START, length) if 0 < length <= _MAX_BYTES else b""


def encode_header(entries: dict[str, Any]) -> bytes:
    """All that comes before the tensors' data. It is sorted, so that equal tensors give equal files."""
    header = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(HEADER_START, "little") + header
