"""Shards: immutable safetensors files of entries, each named after a hash of its own header."""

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
from trainer.cache.layout import FILE_FORMAT, Cache, check_format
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


class Entry(NamedTuple):
    """Where an entry's tensors lie."""

    shard: str
    layout: str
    """JSON: each tensor's name, dtype and shape. Many entries share one, so it is kept as text."""
    offsets: list[int]
    sizes: list[int]
    checksums: list[int]

    def is_intact(self, pieces: list[bytes]) -> bool:
        return [len(piece) for piece in pieces] == self.sizes and list(map(zlib.crc32, pieces)) == self.checksums

    def pieces_in(self, data: bytes, start: int = 0) -> list[bytes]:
        return [data[at - start : at - start + size] for at, size in zip(self.offsets, self.sizes, strict=True)]

    def tensors(self, pieces: list[bytes]) -> Tensors:
        return {
            name: torch.frombuffer(bytearray(piece), dtype=_DTYPES[dtype]).view(shape)
            if piece
            else torch.empty(shape, dtype=_DTYPES[dtype])
            for (name, dtype, shape), piece in zip(json.loads(self.layout), pieces, strict=True)
        }


class ShardWriter:
    """Collects entries, and writes a shard in the background whenever it has enough."""

    def __init__(self, cache: Cache, shard_bytes: int) -> None:
        self._cache, self._shard_bytes = cache, shard_bytes
        self._pending: Tensors = {}
        self._size, self._oldest = 0, 0.0
        self._uploader = ThreadPoolExecutor(1)
        self._uploads: list[Future[str]] = []

    def add(self, key: str, tensors: Tensors) -> None:
        if not self._pending:
            self._oldest = time.monotonic()
        for name, tensor in tensors.items():
            self._pending[f"{key}/{name}"] = tensor.clone(memory_format=torch.contiguous_format)
            self._size += tensor.nbytes
        if self._size >= self._shard_bytes or time.monotonic() - self._oldest > _MAX_AGE_SECONDS:
            self._flush()

    def close(self) -> list[str]:
        """Write what is left, and return the ids of all shards written."""
        self._flush()
        self._uploader.shutdown()
        return [upload.result() for upload in self._uploads]

    def _flush(self) -> None:
        tensors, self._pending, self._size = self._pending, {}, 0
        if self._uploads:
            self._uploads[-1].result()
        if tensors:
            self._uploads.append(self._uploader.submit(self._write, tensors))

    def _write(self, tensors: Tensors) -> str:
        checksums = {name: zlib.crc32(t.view(-1).view(torch.uint8).numpy().data) for name, t in tensors.items()}
        # One key, because safetensors writes several in a random order, and equal shards should get equal names.
        about = json.dumps({"format": FILE_FORMAT, "crc32": checksums}, sort_keys=True, separators=(",", ":"))
        data = safetensors.torch.save(tensors, metadata={"steadytune": about})
        shard_id = digest_bytes(read_header(data))
        self._cache.shard(shard_id).write(data)
        return shard_id


def read_entries(cache: Cache, shard_id: str) -> dict[str, Entry]:
    """A shard's entries by key, from its header alone."""
    shard = cache.shard(shard_id)
    header = read_header(shard)
    if digest_bytes(header) != shard_id:
        raise DamagedShard(f"The header of {shard} is damaged.")
    tensors = json.loads(header)
    about = json.loads(tensors.pop("__metadata__")["steadytune"])
    check_format(about["format"], shard)
    names_by_key: dict[str, list[str]] = {}
    for name in sorted(tensors):
        names_by_key.setdefault(name.partition("/")[0], []).append(name)

    layouts: dict[str, str] = {}

    def entry(names: list[str]) -> Entry:
        layout = json.dumps([[n.partition("/")[2], tensors[n]["dtype"], tensors[n]["shape"]] for n in names])
        spans = [tensors[name]["data_offsets"] for name in names]
        return Entry(
            shard_id,
            layouts.setdefault(layout, layout),
            offsets=[HEADER_START + len(header) + start for start, _ in spans],
            sizes=[stop - start for start, stop in spans],
            checksums=[about["crc32"][name] for name in names],
        )

    return {key: entry(names) for key, names in names_by_key.items()}


def find_damage(cache: Cache, shard_id: str, entries: dict[str, Entry]) -> set[str]:
    """The keys of those of a shard's entries that fail their checksums. Reads the whole shard."""
    data = cache.shard(shard_id).read()
    return {key for key, entry in entries.items() if not entry.is_intact(entry.pieces_in(data))}


def mark_suspect(cache: Cache, shard_id: str) -> None:
    """Have every later preprocess check this shard before it relies on it."""
    with suppress(StorageError):  # the cache may be read-only here
        (cache.suspects / shard_id).write(b"")
