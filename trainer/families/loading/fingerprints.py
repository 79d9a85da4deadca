"""Fingerprints: hashes that tell one model's weights from another's, for cache keys, checkpoints and ranks."""

import hashlib
import io
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from trainer.base import activity
from trainer.base.digests import LENGTH, digest_values
from trainer.base.errors import UsageError
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.rendezvous import Member
from trainer.families.loading.files import JOINED_SHARDS, ModelFiles, read_json
from trainer.storage import LocalLocation, explaining
from trainer.storage.safetensors_header import HEADER_START, read_header

_BLOCK_BYTES = 16 << 20
_SAMPLES = 1024
_SAMPLE_BYTES = 1024
# safetensors sorts a file's tensors by this order, and then by name.
_DTYPE_ORDER = ("U64", "I64", "F64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16", "I8", "U8", "BOOL")


def fingerprint(files: ModelFiles, components: list[str], digest_file: Callable[[Path], str]) -> str:
    """A hash of the components' files, whatever their path and the library version that saved their configs."""
    return _digest_components({name: files.identifying_files(name) for name in components}, digest_file)


def known_fingerprints(files: ModelFiles, components: list[str], digest_file: Callable[[Path], str]) -> Iterator[str]:
    """Every fingerprint under which a cache or a checkpoint may have recorded these weights, `fingerprint` first.

    Release 0.1 hashed an unpacked component's shards one by one, if the component was larger than the host's memory.
    """
    choices = [(files.identifying_files(name), files.fetch(name)) for name in components]
    for choice in product(*choices):
        yield _digest_components(dict(zip(components, choice, strict=True)), digest_file)


def has_fingerprint(files: ModelFiles, components: list[str], recorded: str) -> bool:
    """Whether these components have the `sampled_fingerprint` that a checkpoint has recorded."""
    return recorded in known_fingerprints(files, components, cache(_digest_file_samples))


def _digest_components(files_by_component: dict[str, list[Path]], digest_file: Callable[[Path], str]) -> str:
    def digest(file: Path) -> str:
        return digest_config(read_json(file)) if file.name == "config.json" else digest_file(file)

    return digest_values({component: sorted(map(digest, files)) for component, files in files_by_component.items()})


def sampled_fingerprint(files: ModelFiles, components: list[str]) -> str:
    """A fingerprint of about one MiB of each file, which is quick enough for every start of a run."""
    return fingerprint(files, components, _digest_file_samples)


def require_same_weights(files: ModelFiles, components: list[str], control: ControlPlane) -> None:
    """Check that all ranks have the same weights. Every rank calls this."""
    if control.size > 1:
        by_rank = control.all_gather(sampled_fingerprint(files, components), str)
        mismatched = [member for member, found in zip(control.members, by_rank, strict=True) if found != by_rank[0]]
        refuse_other_weights(components, mismatched)


def refuse_other_weights(components: list[str], mismatched: list[Member]) -> None:
    """Stop if there are `mismatched` ranks, whose weights differ from rank 0's.

    They would mix two models into one, or store different cache entries under one key.
    """
    if mismatched:
        raise UsageError(
            f"The {' or '.join(components)} at model.path differs between rank 0 and rank {mismatched[0]}. "
            "Give every host the same model."
        )


def digest_config(config: dict[str, Any]) -> str:
    """A hash of a component's config, without the keys that only say which library saved it, and from where."""
    settings = {
        key: value for key, value in config.items() if not key.startswith("_") and key != "transformers_version"
    }
    return digest_values(settings)


def digest_whole_file(file: Path) -> str:
    digest = hashlib.sha256()
    with activity.phase(f"hashing {file.parent.name}") as phase, explaining("read", file), _open(file) as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            phase.advance()
    return digest.hexdigest()[:LENGTH]


def _digest_file_samples(file: Path) -> str:
    """A hash of one MiB spread over the file, which is enough to tell two fine-tunes apart."""
    with explaining("read", file), _open(file) as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            stream.seek(offset)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:LENGTH]


def _open(file: Path) -> io.BufferedReader:
    raw = JoinedShards(file.parent) if file.name == JOINED_SHARDS else io.FileIO(file)
    return io.BufferedReader(raw, _SAMPLE_BYTES)


class _TensorInShard(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    shard: Path
    position: int
    """Where its bytes begin in the shard."""
    size: int


class JoinedShards(io.RawIOBase):
    """Reads a folder's shards as the one file that `safetensors.torch.save_file` would write for all their tensors.

    That file's hash identifies an unpacked component, so that its fingerprint does not depend on how it was divided.
    Like any raw stream, it may read fewer bytes than it is asked for.
    """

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
        """Read up to `length` bytes, but not past the end of the header or of the current tensor."""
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


def _tensors_in(shard: Path) -> list[_TensorInShard]:
    header = read_header(LocalLocation(shard))
    entries = json.loads(header)
    del entries["__metadata__"]
    tensors = []
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        position = HEADER_START + len(header) + start
        tensors.append(_TensorInShard(name, entry["dtype"], entry["shape"], shard, position, end - start))
    return tensors


def _header_for(tensors: list[_TensorInShard]) -> bytes:
    """The safetensors header of these tensors. Its keys are in the library's own order, since the hash covers them."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        end = start + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(HEADER_START, "little") + text
