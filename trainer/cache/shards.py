"""Shards: immutable safetensors files that hold the cache's entries.

A shard is named after a hash of its header, and the header has a checksum for each tensor. So the name covers every
byte, and jobs that write to one cache at once cannot corrupt it.
"""

import json
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import safetensors.torch
import torch

from trainer.base.digests import digest_bytes
from trainer.base.errors import RunError
from trainer.cache.layout import FILE_FORMAT, Cache, check_format, id_in
from trainer.families.inputs import Tensors
from trainer.storage import StorageError
from trainer.storage.safetensors_header import HEADER_START, read_header

_MAX_AGE_SECONDS = 60  # bounds the work that a crash can lose
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class DamagedShard(RunError):
    pass


class ShardInfo(NamedTuple):
    """A shard's id, with the size and stamp of its file."""

    shard: str
    size: int
    stamp: str


class ShardEntry(NamedTuple):
    """Where the tensors of one key lie in a shard. The lists have a value for each tensor."""

    shard: str
    layout: str
    """Each tensor's name, dtype and shape, as JSON. Many entries have the same layout, so it is kept as text."""
    offsets: list[int]
    sizes: list[int]
    checksums: list[int]

    @property
    def end(self) -> int:
        """The offset of the first byte after the entry."""
        return max(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    def pieces_in(self, data: bytes, start: int = 0) -> list[bytes]:
        """Cut each tensor's bytes out of `data`, which holds the shard from the offset `start` on."""
        pieces = []
        for offset, size in zip(self.offsets, self.sizes, strict=True):
            position = offset - start
            pieces.append(data[position : position + size])
        return pieces

    def is_intact(self, pieces: list[bytes]) -> bool:
        """Whether the bytes of each tensor have the right length and checksum."""
        return list(map(len, pieces)) == self.sizes and list(map(zlib.crc32, pieces)) == self.checksums

    def tensors(self, pieces: list[bytes]) -> Tensors:
        tensors = {}
        for (name, dtype, shape), piece in zip(json.loads(self.layout), pieces, strict=True):
            if piece:
                tensors[name] = torch.frombuffer(bytearray(piece), dtype=_DTYPES[dtype]).view(shape)
            else:  # `frombuffer` refuses an empty buffer
                tensors[name] = torch.empty(shape, dtype=_DTYPES[dtype])
        return tensors


class ShardWriter:
    """Collects entries, and writes a shard in the background whenever it has enough."""

    def __init__(self, cache: Cache, shard_bytes: int) -> None:
        self._cache = cache
        self._shard_bytes = shard_bytes
        self._pending: Tensors = {}
        self._pending_bytes = 0
        self._pending_since = 0.0
        self._uploader = ThreadPoolExecutor(1)
        self._uploads: list[Future[str]] = []

    def add(self, key: str, tensors: Tensors) -> None:
        if not self._pending:
            self._pending_since = time.monotonic()
        for name, tensor in tensors.items():
            self._pending[f"{key}/{name}"] = tensor.clone(memory_format=torch.contiguous_format)
            self._pending_bytes += tensor.nbytes
        age = time.monotonic() - self._pending_since
        if self._pending_bytes >= self._shard_bytes or age > _MAX_AGE_SECONDS:
            self._flush()

    def close(self) -> list[str]:
        """Write what is left, and return the ids of all shards written."""
        self._flush()
        self._uploader.shutdown()
        return [upload.result() for upload in self._uploads]

    def _flush(self) -> None:
        tensors = self._pending
        self._pending = {}
        self._pending_bytes = 0
        if self._uploads:
            self._uploads[-1].result()  # so that a slow store cannot fill the memory with shards
        if tensors:
            self._uploads.append(self._uploader.submit(self._write, tensors))

    def _write(self, tensors: Tensors) -> str:
        checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
        # One key, because safetensors writes several in a random order, and equal shards should get equal names.
        metadata = json.dumps({"format": FILE_FORMAT, "crc32": checksums}, sort_keys=True, separators=(",", ":"))
        data = safetensors.torch.save(tensors, metadata={"steadytune": metadata})
        shard_id = digest_bytes(read_header(data))
        self._cache.shard(shard_id).write(data)
        return shard_id


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data)


def list_shards(cache: Cache) -> dict[str, ShardInfo]:
    """The shards that are in the cache now, by their ids."""
    shards = [ShardInfo(id_in(file.path), file.size, file.stamp) for file in cache.shard_files()]
    return {info.shard: info for info in shards}


def read_entries(cache: Cache, shard_id: str) -> dict[str, ShardEntry]:
    """A shard's entries by key. Only its header is read."""
    shard = cache.shard(shard_id)
    header = read_header(shard)
    if digest_bytes(header) != shard_id:
        raise DamagedShard(f"The header of {shard} is damaged.")
    tensors = json.loads(header)
    metadata = json.loads(tensors.pop("__metadata__")["steadytune"])
    check_format(metadata["format"], shard)

    names_by_key: dict[str, list[str]] = {}
    for name in sorted(tensors):
        key = name.partition("/")[0]
        names_by_key.setdefault(key, []).append(name)

    entries = {}
    data_start = HEADER_START + len(header)
    layouts: dict[str, str] = {}  # so that equal layouts are one string in memory
    for key, names in names_by_key.items():
        layout = json.dumps(
            [[name.partition("/")[2], tensors[name]["dtype"], tensors[name]["shape"]] for name in names]
        )
        spans = [tensors[name]["data_offsets"] for name in names]
        entries[key] = ShardEntry(
            shard_id,
            layouts.setdefault(layout, layout),
            offsets=[data_start + start for start, _ in spans],
            sizes=[stop - start for start, stop in spans],
            checksums=[metadata["crc32"][name] for name in names],
        )
    return entries


def find_damage(cache: Cache, shard_id: str, entries: dict[str, ShardEntry]) -> set[str]:
    """Read a whole shard, and return the keys of those `entries` that fail their checksums."""
    data = cache.shard(shard_id).read()
    return {key for key, entry in entries.items() if not entry.is_intact(entry.pieces_in(data))}


def mark_suspect(cache: Cache, shard_id: str) -> None:
    """Make the next preprocessing verify this shard before it relies on it."""
    with suppress(StorageError):  # the cache may be read-only here
        (cache.suspects / shard_id).write(b"")
