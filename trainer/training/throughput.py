"""The work that a step does, for the achieved FLOP/s."""

from collections.abc import Iterable

from trainer.cache.reader import CacheReader
from trainer.families.inputs import Sizes, total_pixels
from trainer.memory.tracing import Trace


class Workload:
    """Only the largest bucket is traced. The others count in proportion to their pixels."""

    def __init__(self, trace: Trace, traced: Sizes, reader: CacheReader) -> None:
        for_a_pixel = sum(segment.flops for segment in trace.segments) / total_pixels(traced)
        self._buckets, self._flops = reader.buckets, [for_a_pixel * total_pixels(own) for own in reader.bucket_sizes]

    def flops_of(self, micro_batches: Iterable[list[int]]) -> float:
        return sum(len(samples) * self._flops[self._buckets[samples[0]]] for samples in micro_batches)
