"""Dividing a checkpoint into files, and its files among the ranks."""

import math
import zlib
from collections.abc import Mapping, Sequence

import safetensors.torch
from torch import Tensor

from trainer.checkpoint.format import GROUPS
from trainer.parallel.shards import Shard
from trainer.storage import Location

FILE_BYTES = 256 << 20
_FEWEST_FILES = 8  # so that the ranks of a node share a small checkpoint too
_UNDIVIDED_BYTES = 256 << 10


def split_into_files(group: str, shards: Mapping[str, Shard]) -> dict[str, dict[str, Shard]]:
    """A group's tensors, in files of nearly equal size. It depends only on their sizes, never on the ranks."""
    total = sum(shard.layout.nbytes for shard in shards.values())
    count = max(math.ceil(total / FILE_BYTES), _FEWEST_FILES if total > _UNDIVIDED_BYTES else 1)
    files: dict[int, dict[str, Shard]] = {}
    start = 0
    for name, shard in shards.items():
        middle, start = start + shard.layout.nbytes // 2, start + shard.layout.nbytes
        files.setdefault(middle * count // (total + 1), {})[name] = shard
    return {f"{group}-{number:05}.safetensors": file for number, file in enumerate(files.values())}


def in_rounds(group: str, files: Sequence[str], ranks: Sequence[int]) -> list[dict[int, str]]:
    """The file that each rank handles in each round.

    A rank's files are consecutive, so those of one round lie far apart. ZeRO 1 and 2 keep neighbouring tensors on one
    rank, which would otherwise have to send a whole round's files.
    """
    rounds: list[dict[int, str]] = [{} for _ in range(math.ceil(len(files) / len(ranks)))]
    for number, file in enumerate(files):
        rank = ranks[(number * len(ranks) // len(files) + GROUPS.index(group)) % len(ranks)]
        next(own for own in rounds if rank not in own)[rank] = file
    return rounds


def write_tensors(file: Location, tensors: dict[str, Tensor]) -> int:
    """Returns the file's CRC-32."""
    data = safetensors.torch.save(tensors)
    file.write(data)
    return zlib.crc32(data)
