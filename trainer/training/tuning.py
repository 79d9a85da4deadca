"""Gradient checkpointing and compiling: whether they pay, and setting them up before the first step."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer import activity
from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.memory import is_out_of_memory
from trainer.errors import UsageError
from trainer.training.optimizer import STATE_BYTES_PER_PARAMETER

log = logging.getLogger(__name__)

MICRO_BATCHES_TO_EARN_COMPILING = 1000
_MAX_STATIC_SHAPES = 2  # more buckets than this share one compiled form with dynamic shapes
_HEADROOM = 1.25  # for the backward pass's own tensors, and the allocator's fragments


def should_compile(asked: str | bool, launcher: LauncherChoices, micro_batches_per_rank: int) -> bool:
    """Counts the whole run, not what is left of it, so that a resume chooses the same kernels."""
    if asked != "auto":
        return bool(asked)
    return launcher.dynamo_backend is not None or micro_batches_per_rank >= MICRO_BATCHES_TO_EARN_COMPILING


def bytes_to_train(denoiser: nn.Module, forward_one_sample: Callable[[], object], batch_size: int) -> int:
    """What a step allocates without gradient checkpointing, beyond the weights."""
    trained = sum(parameter.numel() for parameter in denoiser.parameters() if parameter.requires_grad)
    activations, casts = _saved_bytes(denoiser, forward_one_sample)
    return int((activations * batch_size + casts) * _HEADROOM) + trained * STATE_BYTES_PER_PARAMETER


def _saved_bytes(denoiser: nn.Module, forward: Callable[[], object]) -> tuple[int, int]:
    """Add up what autograd would keep for the backward pass, without keeping it: activations, and cast weights."""
    seen = weakref.WeakSet(parameter.untyped_storage() for parameter in denoiser.parameters())
    weight_shapes = {tuple(sorted(parameter.shape)) for parameter in denoiser.parameters()}
    totals = [0, 0]

    def measure(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            totals[tuple(sorted(tensor.shape)) in weight_shapes and tensor.dtype != torch.float32] += storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda _: torch.empty(0)):
        forward()
    return totals[0], totals[1]


@contextmanager
def compiled_blocks(denoiser: Any, rehearsals: Sequence[Callable[[], None]], *, required: bool) -> Iterator[None]:
    """Compile the repeated blocks, by running every bucket once.

    The order is fixed because kernels are tuned to the first shape that they meet, and a resume must get the same.
    """
    # A private name, since `optimize_ddp` has no public one. It would cut graphs differently inside DDP than here.
    settings = {"recompile_limit": 256, "optimize_ddp": False}
    with torch._dynamo.config.patch(settings), ExitStack() as fallback:
        denoiser.compile_repeated_blocks(fullgraph=True, dynamic=len(rehearsals) > _MAX_STATIC_SHAPES)
        try:
            with activity.phase("compiling", len(rehearsals)) as phase:
                for rehearse in rehearsals:
                    rehearse()
                    phase.advance()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().splitlines()[0]
            if required:
                raise UsageError(f"train.compile is true, but compiling failed: {reason}") from None
            log.warning("Compiling failed, so training runs uncompiled: %s", reason)
            fallback.enter_context(torch.compiler.set_stance("force_eager"))
        yield
