"""A device's memory."""

import gc

import psutil
import torch


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and some CUDA libraries raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_bytes(device: torch.device, ranks_on_host: int) -> int:
    """What this rank can still allocate."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // ranks_on_host
