"""This rank's device: claiming it, and explaining that its memory has run out. Nothing else maps a rank to a device."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from trainer.base import devices
from trainer.base.errors import RunError, UsageError
from trainer.base.text import count
from trainer.cluster.topology import Topology
from trainer.config.schema import TrainConfig
from trainer.config.schema.values import Precision
from trainer.diagnosis.gpus import why_none_is_seen, why_unusable

log = logging.getLogger(__name__)

_HOW_TO_USE_CPU = "To run on the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."
# The CPU allocator and some CUDA libraries raise a plain RuntimeError, with one of these texts.
_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "out of memory", "ALLOC_FAILED")


def claim_device(topology: Topology, *, may_use_cpu: bool) -> torch.device:
    """Start this rank's GPU, or take the CPU if the host has none. A broken GPU is an error, unless `may_use_cpu`."""
    visible_gpus = devices.accelerator_count()
    if visible_gpus:
        index = topology.gpu_index(visible_gpus)
        if index >= visible_gpus:
            raise UsageError(
                f"Rank {topology.rank} needs GPU {index} of {topology.host}, which shows only "
                f"{count(visible_gpus, 'GPU')}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there, "
                "or start fewer ranks."
            )
        gpu = devices.accelerator(index)
        problem = why_unusable(gpu)
        if not problem:
            return gpu
        if not may_use_cpu:
            raise UsageError(f"GPU {index} of {topology.host} cannot be used. {_HOW_TO_USE_CPU} {problem}")
        devices.hide_accelerators()
    else:
        problem = why_none_is_seen() if topology.local_rank == 0 else None
        if problem and not may_use_cpu:
            raise UsageError(f"The GPUs of {topology.host} cannot be used. {_HOW_TO_USE_CPU} {problem}")

    if problem:
        log.warning("Running on the CPU, since the GPUs of %s cannot be used. %s", topology.host, problem)
    return devices.CPU


def precision_on(train: TrainConfig, device: torch.device) -> Precision:
    """The precision that `train.precision` means on this device, which matters if it is `auto`."""
    return train.precision_on(gpu=devices.is_accelerator(device), has_bf16=devices.has_bf16(device))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


@contextmanager
def explaining_oom(remedies: Iterable[str]) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a message that names the phase and lists the remedies."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        phase, step = getattr(error, "during", ("loading", None))  # `activity.phase` has recorded it
        failure = RunError(f"Out of memory while {phase}. Try, in this order: {'; '.join(remedies)}.")
        vars(failure)["during"] = (phase, step)
        raise failure from error
