"""CUDA's autocast, which differs from the CPU's. The lists of operators come from the header that torch ships."""

import re
from functools import partial, reduce
from pathlib import Path

import torch

from tests.simulated import NAME
from tests.simulated.kernels import operator_named

_KEY = "AutocastPrivateUse1"
_POLICIES = {
    "LOWER_PRECISION_FP": lambda _: torch.get_autocast_dtype(NAME),
    "FP32": lambda _: torch.float32,
    "FP32_SET_OPT_DTYPE": lambda _: torch.float32,
    "PROMOTE": lambda values: reduce(torch.promote_types, (v.dtype for v in values if _is_cast(v)), torch.bool),
}

_fallbacks, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def install():
    _fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy, choose in _POLICIES.items():
        listed = header.split(f"#define AT_FORALL_{policy}(_)")[1].split("\n\n")[0]
        for packet, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            name = f"{packet}.{overload}" if overload else packet
            _aten.impl(name, partial(_run, name, choose), _KEY)


def _run(name, choose, /, *args, **kwargs):
    dtype = choose(args)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return operator_named(name)(*_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})


def _is_cast(value):
    return torch.is_tensor(value) and value.is_floating_point() and not value.is_cpu and value.dtype != torch.float64


def _cast(value, dtype):
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_cast(value) else value
