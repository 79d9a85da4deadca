"""CUDA graphs: a whole forward and backward pass, recorded once for each bucket and replayed by one launch."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from trainer import activity
from trainer.cluster.memory import release_memory
from trainer.training.batches import Batch

Losses = tuple[Tensor, Tensor]


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Losses


class CudaGraphs:
    def __init__(self, run_pass: Callable[[Batch], Losses], warm_up_batches: Iterable[Batch]) -> None:
        """`run_pass` must add to gradients that exist already, since a graph knows only addresses."""
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}
        # No graph needs anything that another has left, so all share one pool, which the largest has sized.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        batches = list(warm_up_batches)
        release_memory()  # autograd nodes of earlier passes would tie the gradients to their stream
        stream.wait_stream(torch.cuda.current_stream())
        with activity.phase("recording CUDA graphs", len(batches)) as phase:
            with torch.cuda.stream(stream):
                for batch in batches:  # libraries set themselves up at their first call, which cannot be recorded
                    run_pass(batch)
                    phase.advance(0)
            for batch in batches:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    outputs = run_pass(batch)
                self._recordings[_shapes(batch)] = _Recording(graph, _tensors(batch), outputs)
                phase.advance()
        torch.cuda.current_stream().wait_stream(stream)

    def replay(self, batch: Batch) -> Losses:
        graph, inputs, (loss, sample_losses) = self._recordings[_shapes(batch)]
        for recorded, fresh in zip(inputs, _tensors(batch), strict=True):
            recorded.copy_(fresh)
        graph.replay()
        return loss.clone(), sample_losses.clone()


def _tensors(batch: Batch) -> list[Tensor]:
    *tensors, inputs = batch[1:]
    return [*tensors, *(rows[name] for _, rows in sorted(inputs.items()) for name in sorted(rows))]


def _shapes(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in _tensors(batch))
