"""Cache keys in arrays, at 32 bytes each. A Python set takes four times as much."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.base.digests import LENGTH
from trainer.cache.tables import BLOCK_ROWS

Keys = NDArray[np.bytes_]

_DTYPE = f"S{LENGTH}"


def as_keys(keys: Iterable[str]) -> Keys:
    return np.fromiter(keys, _DTYPE)


def keys_of_column(column: pa.Array | pa.ChunkedArray) -> Keys:
    keys = np.empty(len(column), _DTYPE)
    for start in range(0, len(column), BLOCK_ROWS):
        keys[start : start + BLOCK_ROWS] = column[start : start + BLOCK_ROWS].to_numpy(zero_copy_only=False)
    return keys


class KeySet:
    """Distinct keys, numbered in sorted order. The empty key, of an absent field, is never among them."""

    def __init__(self, *parts: Keys) -> None:
        keys = np.concatenate([as_keys([""]), *parts])
        keys.sort()
        self.keys: Keys = keys[1:][keys[1:] != keys[:-1]]

    def __len__(self) -> int:
        return len(self.keys)

    def numbers_of(self, keys: Keys) -> NDArray[np.intp]:
        """Each key's number, or -1."""
        first, end = (self.keys.searchsorted(keys, side) for side in ("left", "right"))
        return np.where(first < end, first, -1)
