"""What a setting does to the time of one FLUX.1 block's forward and backward pass.

The tiny models would show only the cost of launching kernels, so on a GPU the block has its real size.
"""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

from trainer.base.devices import GraphRecorder, free_bytes, is_accelerator, release_memory, synchronize
from trainer.cluster.device import precision_on
from trainer.config.schema import TrainConfig
from trainer.families.inputs import DTYPES
from trainer.model.compile import compile_lazily
from trainer.model.kernels import chosen_kernels

_HEAD_WIDTH = 128
_REAL, _SMALL = (3072, 4096, 512), (256, 256, 32)  # width, image tokens, text tokens
_REAL_BYTES = 10e9  # with unfused attention in fp32
_FEWEST_REPEATS, _SECONDS = 7, 2


def speedup(changed: TrainConfig, plain: TrainConfig, device: torch.device) -> float:
    shape = _REAL if is_accelerator(device) and free_bytes(device, 1) > _REAL_BYTES else _SMALL
    timings = [_timings(train, device, *shape) for train in (plain, changed)]
    # In turns, so that other load on the machine or a GPU that heats up slows both alike.
    pairs: list[list[float]] = []
    while len(pairs) < _FEWEST_REPEATS or sum(map(sum, pairs)) < _SECONDS:
        pairs.append(list(map(next, timings)))
    return statistics.median(before / after for before, after in pairs)


def _timings(train: TrainConfig, device: torch.device, width: int, *tokens: int) -> Iterator[float]:
    """The seconds of both passes, again and again."""
    release_memory()
    dtype = DTYPES[precision_on(train, device)]
    with device:
        block = FluxSingleTransformerBlock(width, width // _HEAD_WIDTH, _HEAD_WIDTH).to(dtype).requires_grad_(False)
        image, text = (torch.randn(1, length, width, dtype=dtype, requires_grad=True) for length in tokens)
        timestep = torch.randn(1, width, dtype=dtype)
    forward = compile_lazily(block.forward, is_dynamic=False, has_peers=False) if train.compile is True else block

    def both_passes() -> None:
        is_mixed = dtype != torch.float32
        with chosen_kernels(train):
            with torch.autocast(device.type, dtype if is_mixed else None, is_mixed, cache_enabled=False):
                _, output = forward(image, text, timestep)
            torch.autograd.grad(output.sum(), (image, text))

    work = _recorded(both_passes, device) if train.cuda_graphs else both_passes
    work()  # which may compile
    while True:
        yield _time(work, device)


def _recorded(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    recorder = GraphRecorder(device)
    synchronize(device)
    with recorder.on_stream():
        work()  # libraries set themselves up at their first call, which cannot be recorded
    return recorder.record(work)[0]


def _time(work: Callable[[], None], device: torch.device) -> float:
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began
