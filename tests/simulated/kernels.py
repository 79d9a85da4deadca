"""Registering the device's operators with torch's dispatcher, which lists its own only under private names."""

from functools import cache, partial

import torch

from tests.simulated import labels, memory, trace
from tests.simulated.launching import Launch, kernel_for
from tests.simulated.streams import current_stream

_KEY = "PrivateUse1"
# These only describe memory, which the CPU's kernels do for any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_SETTERS = ("set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset")
# The generic forms of these would look for a kernel in C++, or launch many for one.
_WHOLE = ("convolution", "convolution_backward", "clone", "_foreach_")
_CANONICAL_NAN = 0x7FFF
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_fallbacks, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


@cache
def operator_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def install():
    _fallbacks.fallback(lambda operator, *args, **kwargs: kernel_for(operator)(*args, **kwargs), _KEY)
    own = {name: partial(_describe, name) for name in (*_VIEWS, *_SETTERS)}
    own |= {"copy_": _copy, "_to_copy": _to_copy, "resize_": _resize, "_foreach_copy_": _foreach_copy}
    for name, kernel in ({name: partial(_launch, name) for name in _hidden_from_fallback()} | own).items():
        _aten.impl(name, kernel, _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):  # `tensor.data = other` may cross between the host and CUDA
        _aten.impl("_has_compatible_shallow_copy_type", lambda *tensors: not any(t.is_meta for t in tensors), key)


def _hidden_from_fallback():
    """Operators whose generic form would be chosen over the fallback, though the CPU runs them whole."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name = full_name.split("::")
        if space != "aten" or has(full_name, "CompositeImplicitAutograd"):
            continue
        is_generic = has(full_name, "CompositeExplicitAutograd") or has(
            full_name, "CompositeExplicitAutogradNonFunctional"
        )
        if is_generic and (has(full_name, "CPU") or name.startswith(_WHOLE)):
            yield name


def _launch(name, /, *args, **kwargs):
    return kernel_for(operator_named(name))(*args, **kwargs)


def _describe(name, /, *args, **kwargs):
    return operator_named(name).redispatch(_CPU_KEYS, *args, **kwargs)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):  # a number that torch had wrapped
        return target.fill_(source)
    reading, writing = Launch("aten::copy_"), Launch("aten::copy_")  # on two streams if they are on two devices
    from_memory = reading.lower(source, allows_host=torch.is_tensor)
    to_memory = writing.lower(target, writes=True, allows_host=torch.is_tensor)
    stream = writing.stream or reading.stream
    if source.is_cpu:
        trace.announce(trace.UPLOAD, "pinned" if source.is_pinned() else "pageable")
    if source.numel() and source.is_cpu and not non_blocking:
        stream.synchronize("a blocking copy to the device")
    elif source.numel() and target.is_cpu and not (non_blocking and target.is_pinned()):
        stream.synchronize("a copy to the host")
    to_memory.copy_(from_memory)
    if stream.capture:
        stream.capture.add(partial(to_memory.copy_, from_memory), None)
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    """CUDA's kernel passes 16-bit floats through fp32, from which every NaN comes back as the same bits."""
    _launch("_foreach_copy_", targets, sources, non_blocking)
    for target in targets:
        if target.dtype in (torch.bfloat16, torch.float16):
            on_host = labels.as_host(target)
            on_host.view(torch.int16).masked_fill_(on_host.isnan(), _CANONICAL_NAN)


def _to_copy(source, *, non_blocking=False, memory_format=None, pin_memory=None, **options):
    """torch's own would ask C++ for pinned memory."""
    device = torch.device(options.get("device") or source.device)
    pinned = non_blocking and device.type == "cpu"
    target = torch.empty_like(source, memory_format=memory_format, pin_memory=pinned, **options)
    return target if target.is_meta else _copy(target, source, non_blocking)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        resized = Launch("aten::resize_").lower(tensor).clone().resize_(size, memory_format=memory_format)
        tensor.data = memory.allocate(resized, current_stream(tensor.device))
    return tensor
