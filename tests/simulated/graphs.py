"""CUDA graphs. A replay repeats the recorded kernels on the recorded memory, and runs none of the caller's Python."""

from contextlib import contextmanager

import torch

from tests.simulated import trace
from tests.simulated.streams import Stream, current_stream, default_stream, synchronize


class Graph:
    def __init__(self):
        self._launches = []

    def add(self, run, results):
        self._launches.append((run, results))

    @torch.no_grad()
    def replay(self):
        trace.announce(trace.REPLAY, "graph")
        for run, recorded in self._launches:
            fresh = run()
            pairs = zip(recorded, fresh, strict=True) if isinstance(recorded, list | tuple) else [(recorded, fresh)]
            for old, new in pairs:
                if old is not None:
                    old.copy_(new)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    """Unlike a GPU, it also runs what it records."""
    stream = stream or Stream()
    if stream is default_stream(stream.device):
        raise RuntimeError("CUDA graphs must be captured on a non-default stream.")

    def refuse(kind, detail):
        if current_stream() is stream and (kind == trace.HOST_WAIT or (kind, detail) == (trace.UPLOAD, "pageable")):
            raise RuntimeError(f"operation not permitted when stream is capturing: {kind}, {detail}")

    synchronize()
    stream.capture = graph
    try:
        with stream, trace.listening(refuse):
            yield
    finally:
        stream.capture = None
