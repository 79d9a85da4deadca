"""Device memory: how much is free, and out-of-memory errors."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil
import torch

from trainer.errors import RunError


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and some CUDA libraries raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def explaining_oom(remedies: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        phase, _ = during = getattr(error, "during", ("loading", None))
        failure = RunError(f"Out of memory while {phase}. Try, in this order: {'; '.join(remedies)}.")
        vars(failure)["during"] = during
        raise failure from error


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_bytes(device: torch.device, ranks_on_host: int) -> int:
    """The bytes that this rank can still allocate on its device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // ranks_on_host
