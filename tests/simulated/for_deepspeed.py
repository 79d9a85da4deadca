"""DeepSpeed's view of the device: one that runs behind the host, on streams, as CUDA does."""

from functools import partial

import deepspeed
import torch
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from tests.simulated import NAME

_AS_IN_THE_DEVICE_MODULE = (
    *("device", "set_device", "current_device", "device_count", "synchronize"),
    *("Stream", "Event", "stream", "current_stream", "default_stream"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_stats"),
)


class Accelerator(CPU_Accelerator):
    FloatTensor = property(lambda self: partial(torch.tensor, dtype=torch.float32, device=self.current_device_name()))
    ByteTensor = property(lambda self: partial(torch.tensor, dtype=torch.uint8, device=self.current_device_name()))

    def __init__(self):
        super().__init__()
        self._name = NAME

    def is_synchronized_device(self):
        return False

    def device_name(self, device_index=None):
        return NAME if device_index is None else f"{NAME}:{device_index}"

    def current_device_name(self):
        return self.device_name(self.current_device())

    def communication_backend_name(self):
        return torch.distributed.get_default_backend_for_device(NAME)

    def create_op_builder(self, name):
        return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)  # only CPU ranks have it

    def on_accelerator(self, tensor):
        return tensor.device.type == NAME

    def pin_memory(self, tensor, *_, **__):
        return tensor.pin_memory()

    def is_pinned(self, tensor):
        return tensor.is_pinned()


def install():
    for name in _AS_IN_THE_DEVICE_MODULE:
        setattr(Accelerator, name, staticmethod(getattr(torch.get_device_module(NAME), name)))
    set_accelerator(Accelerator())
    deepspeed.ops.__compatible_ops__ = None  # on a GPU, filling it takes a compiler and many seconds
