"""All that differs between kinds of device. The rest of the code only asks whether a device is an accelerator."""

import gc
import os
import resource
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

CPU = torch.device("cpu")
USABLE_SHARE = 0.9
"""The share of free memory that tensors can use. The rest goes to fragmentation and the libraries' workspaces."""
SHOWING_NONE = {"CUDA_VISIBLE_DEVICES": ""}
"""The variables with which a process sees no accelerator."""
_FIRST_WITH_FP8 = (8, 9)

Result = TypeVar("Result")


def accelerator_count() -> int:
    """The accelerators that torch counts. For CUDA, that includes cards that it will fail to start."""
    kind = torch.accelerator.current_accelerator()
    return torch.accelerator.device_count() if kind and kind.type != "mps" else 0  # MPS has no collectives


def accelerator(index: int) -> torch.device:
    kind = torch.accelerator.current_accelerator()
    assert kind is not None
    return torch.device(kind.type, index)


def showing_only(index: int) -> dict[str, str]:
    """The variables with which a child process sees only this one of our accelerators."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def hide_accelerators() -> None:
    """Keep the libraries off GPUs that cannot start, which torch calls available once DeepSpeed is imported."""
    os.environ.update(SHOWING_NONE, PYTORCH_NVML_BASED_CUDA_CHECK="0")


def is_accelerator(device: torch.device) -> bool:
    return device.type != CPU.type


def start(device: torch.device) -> None:
    """Make the accelerator this process's own, and run a kernel, since only that shows that torch has any for it."""
    torch.accelerator.set_device_index(device.index)
    torch.ones(1, device=device).item()


def name_of(device: torch.device) -> str:
    return _properties(device).name if is_accelerator(device) else CPU.type


def uuid_of(device: torch.device) -> str | None:
    return str(_properties(device).uuid) if is_accelerator(device) else None


def has_bf16(device: torch.device) -> bool:
    """Whether the device is an accelerator that computes in bf16 natively."""
    return is_accelerator(device) and torch.get_device_module(device).is_bf16_supported(including_emulation=False)


def has_fp8(device: torch.device) -> bool:
    """Whether fp8 matmuls run. The CPU emulates them."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def autocast_covers(operator: str) -> bool:
    """Whether a GPU's autocast has a rule for this operator, which varies with torch. It has no public way to ask."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "AutocastCUDA")


def collective_backend(device: torch.device) -> str:
    return torch.distributed.get_default_backend_for_device(device)


def nccl_version() -> str | None:
    return ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else None


def cuda_architectures() -> list[str]:
    """What this torch has kernels for, such as `sm_80`. It is empty if CUDA cannot start."""
    return torch.cuda.get_arch_list()


def free_bytes(device: torch.device, ranks_on_host: int) -> int:
    """The bytes that this rank can still allocate on its device."""
    if not is_accelerator(device):
        return psutil.virtual_memory().available // ranks_on_host
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device.index)[0]


def peak_bytes(device: torch.device) -> int:
    """The most that tensors have taken on an accelerator, or the most that this process has taken on the host."""
    if is_accelerator(device):
        return torch.accelerator.max_memory_allocated(device.index)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def release_memory() -> None:
    gc.collect()
    if accelerator_count():
        torch.accelerator.empty_cache()


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in the memory from which `device` copies without holding up the host."""
    if not is_accelerator(device):
        return tensor
    # A new thread starts on the first GPU, and pinning would open a context there.
    with torch.accelerator.device_index(device.index):
        return tensor.pin_memory()


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize(device.index)


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """Within the block, work does not queue behind that of the main stream."""
    return torch.Stream(device) if is_accelerator(device) else nullcontext()


def record_event(device: torch.device, *, timed: bool = False) -> torch.Event:
    """An event behind all that is queued on the accelerator's current stream."""
    event = torch.Event(device, enable_timing=timed)
    event.record()
    return event


class GraphRecorder:
    """Records CUDA graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._pool, self._stream = self._module.graph_pool_handle(), self._module.Stream()

    def on_stream(self) -> AbstractContextManager[object]:
        return self._module.stream(self._stream)

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that replays the work's kernels, and the result into which each replay writes."""
        graph = self._module.CUDAGraph()
        with self._module.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result


def _properties(device: torch.device) -> Any:
    return torch.get_device_module(device).get_device_properties(device)
