"""The device's allocator. It counts bytes, and refuses two uses of the same memory that no wait has put in order."""

from collections import Counter

import torch

from tests.simulated import NAME, labels, setting
from tests.simulated.streams import current_stream, index_of

TOTAL_BYTES = setting("memory")
allocated, peak = Counter(), Counter()
"""Bytes, by the device's index."""


class StreamRace(RuntimeError):
    pass


class Allocation:
    """Lives as long as the storage that it is an attribute of."""

    size = 0

    def __init__(self, size, stream):
        self._pool, self._index = stream, stream.device_index
        self._uses = {}
        """By stream, and then by (first byte, end, whether it writes): the last launch and its operator."""
        self.recorded_streams = {stream}
        self._check_reuse()
        if size > TOTAL_BYTES - allocated[self._index]:
            raise torch.OutOfMemoryError(
                f"{NAME} out of memory. Tried to allocate {size} bytes. Device {self._index} has a total "
                f"capacity of {TOTAL_BYTES} bytes, of which {allocated[self._index]} are in use."
            )
        self.size = size
        allocated[self._index] += size
        peak[self._index] = max(peak[self._index], allocated[self._index])

    def __del__(self, allocated=allocated):  # globals are gone when Python exits
        allocated[self._index] -= self.size
        for stream in self._uses.keys() - self.recorded_streams:
            self._pool.freed[stream] = max(self._pool.freed.get(stream, (0, "")), *self._uses[stream].values())

    def use(self, tensor, stream, launch, operator, writes):
        first = tensor.data_ptr()
        end = first + tensor.nbytes
        for other in self._uses.keys() - {stream}:
            for (its_first, its_end, it_writes), (its_launch, its_operator) in self._uses[other].copy().items():
                conflicts = (writes or it_writes) and first < its_end and its_first < end
                if conflicts and not stream.runs_after(other, its_launch):
                    raise StreamRace(f"{operator} on {stream} does not wait for {its_operator} on {other}")
        self._uses.setdefault(stream, {})[first, end, writes] = launch, operator

    def _check_reuse(self):
        """As in CUDA's caching allocator, a stream may get what it has freed at its very next request."""
        while self._pool.freed:
            other, (launch, operator) = self._pool.freed.popitem()
            if not self._pool.runs_after(other, launch):
                raise StreamRace(
                    f"{self._pool} may reuse memory that {operator} on {other} still needs: record_stream is missing"
                )


def allocate(result, stream):
    """A kernel's new host tensor, as one on the device."""
    tensor = labels.as_device(result, stream.device_index)
    storage = tensor.untyped_storage()
    storage.allocation = Allocation(storage.nbytes(), stream)
    return tensor


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def record_stream(tensor, stream):
    allocation_of(tensor).recorded_streams.add(stream)


def resize_storage(storage, size):
    """FSDP2 frees and allocates this way. A storage from DLPack cannot move, so only the books change."""
    assert size <= storage.nbytes(), "the simulated device cannot grow a storage"
    storage.allocation = None
    storage.allocation = Allocation(size, current_stream(storage.device))
    return storage


def get_memory_info(device=None):
    return TOTAL_BYTES - allocated[index_of(device)], TOTAL_BYTES


def memory_stats(device=None):
    counts = {"current": allocated[index_of(device)], "peak": peak[index_of(device)]}
    return {f"{kind}_bytes.all.{when}": size for kind in ("allocated", "reserved") for when, size in counts.items()}


def reset_peak_memory_stats(device=None):
    peak[index_of(device)] = allocated[index_of(device)]
