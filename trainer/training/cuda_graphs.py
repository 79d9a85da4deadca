"""CUDA graphs: a whole forward and backward pass, recorded once for each bucket and replayed by one launch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.base import activity
from trainer.base.devices import GraphRecorder, release_memory, synchronize
from trainer.training.data.batches import Batch

Losses = tuple[Tensor, Tensor]


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Losses


class CudaGraphs:
    def __init__(
        self, device: torch.device, run_pass: Callable[[Batch], Losses], warm_up_batches: Iterable[Batch]
    ) -> None:
        """`run_pass` must add to gradients that exist already, since a graph knows only addresses."""
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}
        # No graph needs anything that another has left, so all share one pool, which the largest has sized.
        recorder = GraphRecorder(device)
        batches = list(warm_up_batches)
        release_memory()  # autograd nodes of earlier passes would tie the gradients to their stream
        synchronize(device)
        with activity.phase("recording CUDA graphs", len(batches)) as phase:
            with recorder.on_stream():
                for batch in batches:  # libraries set themselves up at their first call, which cannot be recorded
                    run_pass(batch)
                    phase.advance(0)
            for batch in batches:
                replay, outputs = recorder.record(partial(run_pass, batch))
                self._recordings[_shapes(batch)] = _Recording(replay, _tensors(batch), outputs)
                phase.advance()
        synchronize(device)

    def replay(self, batch: Batch) -> Losses:
        replay, inputs, (loss, sample_losses) = self._recordings[_shapes(batch)]
        for recorded, fresh in zip(inputs, _tensors(batch), strict=True):
            recorded.copy_(fresh)
        replay()
        return loss.clone(), sample_losses.clone()


def _tensors(batch: Batch) -> list[Tensor]:
    *tensors, inputs = batch[1:]
    return [*tensors, *(rows[name] for _, rows in sorted(inputs.items()) for name in sorted(rows))]


def _shapes(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in _tensors(batch))
