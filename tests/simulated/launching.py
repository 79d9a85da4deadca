"""One launch: the CPU's kernel on the device's tensors, after the checks that CUDA would make."""

import time
from functools import cache

import torch
from torch import Tensor

from tests.simulated import NAME, generators, labels, memory, setting, trace
from tests.simulated.streams import current_stream

# Besides the pointwise operators, these take a host tensor without dimensions as a number.
_TAKE_HOST_SCALARS = ("fill", "masked_fill", "index_fill", "index_put", "_index_put_impl", "where", "_foreach_")
_INDEXING = ("index", "index_put", "_index_put_impl", "_unsafe_index")
# A GPU adds up these operators' 16-bit products in fp32. Most CPUs are also many times faster that way.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_16_BITS = (torch.bfloat16, torch.float16)


class Launch:
    """Hands a kernel the host's view of its arguments, and takes its results onto the device."""

    def __init__(self, name, device=None):
        self.name, self.stream, self._number = name, None, None
        self._originals = {}
        if device is not None:
            self._begin(device)

    def lower(self, value, *, writes=False, allows_host=lambda _: False):
        if isinstance(value, (list, tuple)):
            return [self.lower(each, writes=writes, allows_host=allows_host) for each in value]
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            if not allows_host(value):
                self._refuse("cpu")
            return value
        if not self.stream:
            self._begin(value.device)
        elif value.device != self.stream.device:
            self._refuse(value.device)
        if value.numel():
            self._use(value, writes)
            lowered = labels.as_host(value)
        else:  # an empty `out=` may be resized
            lowered = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
        self._originals[id(lowered)] = value, lowered
        return lowered

    def lift(self, value):
        if isinstance(value, (list, tuple)):
            return type(value)(map(self.lift, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._originals:
            self._use(tensor := memory.allocate(value, self.stream), writes=True)
            return tensor
        original = self._originals[id(value)][0]
        if original.shape != value.shape:
            original.data = memory.allocate(value, self.stream)
        return original

    def _begin(self, device):
        self.stream = current_stream(device)
        self._number = self.stream.launch()

    def _use(self, tensor, writes):
        allocation = memory.allocation_of(tensor)
        if tensor.numel() and not allocation.size:
            raise RuntimeError(f"{self.name}: the tensor's storage has been freed")
        allocation.use(tensor, self.stream, self._number, self.name, writes)

    def _refuse(self, other):
        ours = self.stream.device if self.stream else NAME
        raise RuntimeError(
            f"{self.name}: Expected all tensors to be on the same device, but found at least two devices, "
            f"{ours} and {other}!"
        )


class Kernel:
    def __init__(self, operator):
        self._operator, self._name = operator, operator.name()
        arguments = operator._schema.arguments  # no public name tells which arguments it writes to
        self._argument_names = [argument.name for argument in arguments]
        self._written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        stem = operator.overloadpacket.__name__.rstrip("_")
        self._takes_host_scalars = torch.Tag.pointwise in operator.tags or stem.startswith(_TAKE_HOST_SCALARS)
        self._fault = setting("broken").get(self._name)
        self._is_indexing = stem in _INDEXING
        self._is_product = stem in _PRODUCTS
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self._is_read_by_host = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        )

    def __call__(self, *args, **kwargs):
        trace.announce(trace.KERNEL, self._name)
        launch = Launch(self._name, kwargs.get("device"))
        lowered = [self._lower(launch, name, value) for name, value in zip(self._argument_names, args, strict=False)]
        options = {name: self._lower(launch, name, value) for name, value in kwargs.items()}
        if self._waits(args, kwargs):
            launch.stream.synchronize(self._name)

        def run():
            return self._run(lowered, options, launch.stream.device_index)

        if self._fault == "hangs":
            time.sleep(1e6)
        result = run()
        if self._fault == "wrong":
            (result[0] if isinstance(result, tuple) else result).mul_(1.5)
        if launch.stream.capture:
            launch.stream.capture.add(run, result)
        return launch.lift(result)

    def _lower(self, launch, name, value):
        if name == "device":
            return "cpu"
        if name == "generator" and value is not None and not generators.is_on_device(value):
            raise RuntimeError(f"{self._name}: Expected a '{NAME}' device type for generator but found 'cpu'")
        if name in self._written:
            return launch.lower(value, writes=True)
        if self._is_indexing and name == "indices":
            return launch.lower(value, allows_host=torch.is_tensor)
        return launch.lower(value, allows_host=self._is_number)

    def _is_number(self, tensor):
        return self._takes_host_scalars and not tensor.ndim

    def _waits(self, args, kwargs):
        if self._is_indexing:  # for the size of a mask's selection, or for the upload of indices from the host
            indices = [index for index in args[1] if index is not None]
            is_masked_fill = len(indices) == 1 and len(args) > 2 and args[2].is_cpu and not indices[0].is_cpu
            return not is_masked_fill and any(index.is_cpu or index.dtype == torch.bool for index in indices)
        return self._is_read_by_host and kwargs.get("output_size") is None

    def _run(self, args, kwargs, index):
        # A number that torch had wrapped in a tensor arrives as a plain one, which may need another overload.
        is_unwrapped = len(args) > 1 and isinstance(args[1], int | float) and self._operator._overloadname == "Tensor"
        operator = self._operator.overloadpacket if is_unwrapped else self._operator
        if self._is_product and args[0].dtype in _16_BITS and "out" not in kwargs:
            return self._run_in_fp32(args, kwargs)
        if not self._is_random:
            return operator(*args, **kwargs)
        with generators.drawing_on_device(index):
            return operator(*args, **kwargs)

    def _run_in_fp32(self, args, kwargs):
        dtype = args[0].dtype
        if any(isinstance(value, Tensor) and value.dtype != dtype for value in args):
            return self._operator(*args, **kwargs)  # which refuses them, as a GPU would
        widened = [value.float() if isinstance(value, Tensor) else value for value in args]
        result = self._operator(*widened, **kwargs)
        if self._written:
            return args[0].copy_(result)
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


kernel_for = cache(Kernel)
