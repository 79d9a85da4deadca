"""Reading a folder's shards as the one .safetensors file that would hold all their tensors.

That file's hash identifies an unpacked component, so that its fingerprint does not depend on how it was divided.
"""

import io
import json
import os
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

from trainer.storage import LocalLocation
from trainer.storage.safetensors_header import HEADER_START, read_header

JOINED_NAME = "joined-shards"
"""The name under which a folder's joined shards are asked for. No such file is written."""

_DTYPE_ORDER = ("U64", "I64", "F64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16", "I8", "U8", "BOOL")
"""safetensors sorts a file's tensors by this, and then by name."""


class _Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    shard: Path
    position: int
    """Where its bytes begin in the shard."""
    size: int


class JoinedShards(io.RawIOBase):
    """The bytes that `safetensors.torch.save_file` would write. Like any raw stream, it may read fewer than asked."""

    def __init__(self, folder: Path) -> None:
        tensors = [tensor for shard in folder.glob("*.safetensors") for tensor in _tensors_in(shard)]
        self._tensors = sorted(tensors, key=lambda tensor: (_DTYPE_ORDER.index(tensor.dtype), tensor.name))
        self._header = _header_for(self._tensors)
        self._starts = [len(self._header)]
        for tensor in self._tensors:
            self._starts.append(self._starts[-1] + tensor.size)
        self._size = self._starts[-1]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_within_one_part(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_within_one_part(self, length: int) -> bytes:
        if self._position >= self._size:
            return b""
        if self._position < len(self._header):
            return self._header[self._position : self._position + length]
        number = bisect_right(self._starts, self._position) - 1
        tensor = self._tensors[number]
        offset = self._position - self._starts[number]
        with tensor.shard.open("rb") as stream:
            stream.seek(tensor.position + offset)
            return stream.read(min(length, tensor.size - offset))


def _tensors_in(shard: Path) -> list[_Tensor]:
    header = read_header(LocalLocation(shard))
    entries = json.loads(header)
    del entries["__metadata__"]
    tensors = []
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        position = HEADER_START + len(header) + start
        tensors.append(_Tensor(name, entry["dtype"], entry["shape"], shard, position, end - start))
    return tensors


def _header_for(tensors: list[_Tensor]) -> bytes:
    """In the library's own order of entries, since the hash covers it."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        end = start + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(HEADER_START, "little") + text
