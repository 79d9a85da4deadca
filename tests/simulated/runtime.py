"""The device module `torch.sim`, and the functions of `torch.accelerator`, which would ask C++."""

import os
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend  # experimental, and so private

from tests.simulated import NAME, generators, graphs, memory, setting, streams
from tests.simulated.streams import index_of, thread_state

_DEVICES = setting("devices")
_CAPABILITY = (9, 0)


def set_device(device):
    if (index := index_of(device)) >= _DEVICES:
        raise RuntimeError(f"{NAME} error: invalid device ordinal")
    thread_state().index = index
    if index:  # C++ believes in one device, and has an autograd thread only for that
        torch.autograd.set_multithreading_enabled(False)


@contextmanager
def on_device(device):
    before = index_of()
    if device is not None and device != -1:
        set_device(device)
    try:
        yield
    finally:
        thread_state().index = before


def get_device_properties(device=None):
    node = int(os.environ.get("RANK", 0)) - int(os.environ.get("LOCAL_RANK", 0))
    major, minor = _CAPABILITY
    uuid = f"{NAME}-{node}-{index_of(device)}"
    return SimpleNamespace(
        name="Simulated device", uuid=uuid, total_memory=memory.TOTAL_BYTES, major=major, minor=minor
    )


def manual_seed_all(seed):
    for index in range(_DEVICES):
        generators.default_generator(index).manual_seed(seed)


_SHARED = {
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "empty_cache": lambda: None,
    "memory_stats": memory.memory_stats,
    "memory_allocated": lambda device=None: memory.allocated[index_of(device)],
    "memory_reserved": lambda device=None: memory.allocated[index_of(device)],
    "max_memory_allocated": lambda device=None: memory.peak[index_of(device)],
    "max_memory_reserved": lambda device=None: memory.peak[index_of(device)],
    "reset_peak_memory_stats": memory.reset_peak_memory_stats,
}
_ACCELERATOR = _SHARED | {
    "current_device_index": index_of,
    "set_device_index": set_device,
    "device_index": on_device,
    "get_memory_info": memory.get_memory_info,
}
_MODULE = _SHARED | {
    "is_available": lambda: _DEVICES > 0,
    "is_initialized": lambda: True,
    "init": lambda: None,
    "_is_in_bad_fork": lambda: False,
    "device_count": lambda: _DEVICES,
    "current_device": index_of,
    "set_device": set_device,
    "device": on_device,
    "get_device_properties": get_device_properties,
    "get_device_name": lambda device=None: get_device_properties(device).name,
    "get_device_capability": lambda device=None: _CAPABILITY,
    "is_bf16_supported": lambda including_emulation=True: True,
    "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
    "mem_get_info": memory.get_memory_info,
    "manual_seed_all": manual_seed_all,
    "get_rng_state": lambda device=None: generators.default_generator(index_of(device)).get_state(),
    "set_rng_state": lambda state, device=None: generators.default_generator(index_of(device)).set_state(state),
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": lambda stream: stream or nullcontext(),
    "default_stream": streams.default_stream,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: streams.current_stream().capture is not None,
}


def install():
    vars(module := ModuleType(f"torch.{NAME}")).update(_MODULE)
    _setup_privateuseone_for_python_backend(NAME, module)
    vars(torch.accelerator).update(_ACCELERATOR)
    torch.Stream, torch.Event, torch.Tensor.record_stream = streams.Stream, streams.Event, memory.record_stream
    torch.Tensor.to = _to
    _on_device_storages("resize_", memory.resize_storage)
    _on_device_storages("size", lambda storage: storage.allocation.size)


def _to(tensor, *args, **kwargs):
    """C++ takes a device without an index for the first, instead of the current one."""
    if args and isinstance(args[0], str | torch.device) and str(args[0]) == NAME:
        args = (torch.device(NAME, index_of()), *args[1:])
    return torch._C.TensorBase.to(tensor, *args, **kwargs)


def _on_device_storages(name, method):
    original = getattr(torch.UntypedStorage, name)

    def either(storage, *args):
        return (method if storage.device.type == NAME else original)(storage, *args)

    setattr(torch.UntypedStorage, name, either)
