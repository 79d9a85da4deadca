"""The device's memory is host memory under another DLPack label, so either side can see a tensor without a copy."""

import ctypes

import torch

_CPU, _PRIVATE_USE_1 = 1, 12  # DLPack's DLDeviceType
_DEVICE_OFFSET = 8  # of `device` in a DLTensor: its type and its index

_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_Device = ctypes.c_int32 * 2


def as_host(tensor):
    return tensor if tensor.is_cpu else _relabel(tensor, _CPU, 0)


def as_device(tensor, index):
    return _relabel(tensor, _PRIVATE_USE_1, index)


def _relabel(tensor, kind, index):
    # The public `from_dlpack` would ask the tensor for its device, and refuses one that requires a gradient.
    capsule = torch._C._to_dlpack(tensor)
    _Device.from_address(_address(capsule, b"dltensor") + _DEVICE_OFFSET)[:] = kind, index
    relabelled = torch._C._from_dlpack(capsule)
    if tensor.is_conj():  # as in rotary embeddings; DLPack has no such flag
        torch._C._set_conj(relabelled, True)
    return relabelled
