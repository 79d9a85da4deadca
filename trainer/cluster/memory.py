"""Out-of-memory errors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from trainer.base.errors import RunError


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
