"""Pinned memory: ordinary host memory with a mark on its storage."""

from functools import wraps

import torch
from torch.utils._device import _device_constructors

_FACTORIES = ("empty", "empty_like", "zeros", "zeros_like", "ones", "full", "tensor")

_aten = torch.library.Library("aten", "IMPL")


def install():
    _aten.impl("is_pinned", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "is_locked"), "CPU")
    _aten.impl("_pin_memory", lambda tensor, device=None: _pin(tensor.clone()), "CPU")
    _device_constructors()  # caches the originals, by which `with torch.device(…)` knows them
    for name in _FACTORIES:
        setattr(torch, name, _pinning(getattr(torch, name)))


def _pin(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    tensor.untyped_storage().is_locked = True
    return tensor


def _pinning(factory):
    @wraps(factory)
    def create(*args, pin_memory=False, **kwargs):
        return _pin(factory(*args, **kwargs)) if pin_memory else factory(*args, **kwargs)

    return create
