"""Frozen linear layers that are quantised or offloaded to host memory, and restored only during one matmul.

The matmul is one operator, whose backward pass restores the weight again. Autograd and the compiler would otherwise
keep the restored weight in between, which is all the memory that was to be saved. torchao's own parameters do keep it.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.devices import pinned, record_event
from trainer.base.optional_imports import import_extra
from trainer.config.schema import TrainConfig
from trainer.model.activation_checkpointing import is_among

_NF4_GROUP = 64  # weights that share a scale
_BYTES_PER_WEIGHT = {"int8": 1.0, "fp8": 1.0, "nf4": 0.5 + 4 / _NF4_GROUP}
_VALUE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_COPIES_AHEAD = 4


def import_quantiser(kind: str) -> Any:
    module = {"int8": "torchao.quantization", "fp8": "torchao.quantization", "nf4": "bitsandbytes.functional"}.get(kind)
    return module and import_extra(module, "quantise", f"train.quantise {kind}")


def frozen_layers(block: nn.Module) -> list[nn.Linear]:
    layers = (layer for name, layer in block.named_modules() if type(layer) is nn.Linear and "lora_" not in name)
    return [layer for layer in layers if not layer.weight.requires_grad and layer.weight.numel() % _NF4_GROUP == 0]


def bytes_per_weight(train: TrainConfig, dtype: torch.dtype) -> float:
    return _BYTES_PER_WEIGHT.get(train.quantise, dtype.itemsize)


def bytes_on_device(weights_by_block: Sequence[int], train: TrainConfig, dtype: torch.dtype) -> int:
    """The bytes of the blocks' `frozen_layers` that `compress_frozen_layers` leaves on the device."""
    staying = sum(n for number, n in enumerate(weights_by_block) if not is_among(number, train.offload_blocks))
    return int(staying * bytes_per_weight(train, dtype))


def pinned_bytes(layers_by_block: Sequence[Sequence[int]], train: TrainConfig, dtype: torch.dtype) -> int:
    """The host memory of the layers that `compress_frozen_layers` offloads, given each layer's number of weights."""
    total = 0
    for number, layers in enumerate(layers_by_block):
        if is_among(number, train.offload_blocks):
            sizes = [weights * bytes_per_weight(train, dtype) for weights in layers]
            total += sum(2 ** math.ceil(math.log2(size)) for size in sizes)  # torch pins memory in powers of two
    return total


def compress_frozen_layers(
    blocks: Sequence[nn.Module], train: TrainConfig, device: torch.device, dtype: torch.dtype
) -> None:
    for number, block in enumerate(blocks):
        compress_block(block, number, train, device, dtype)


def compress_block(
    block: nn.Module, number: int, train: TrainConfig, device: torch.device, dtype: torch.dtype, *, shards: bool = False
) -> None:
    """Quantise or offload one layer at a time, so that the device never holds the model at its full size.

    With `shards`, what is stored becomes a parameter, which the strategy then shards as it does any other.
    """
    is_offloaded = is_among(number, train.offload_blocks)
    for layer in frozen_layers(block) if is_offloaded or train.quantise != "none" else ():
        packed = _pack(layer.weight.data.to(device, dtype, copy=True), train.quantise)
        if is_offloaded:
            packed = pinned(packed.cpu(), device)
        if shards:
            packed = nn.Parameter(packed, requires_grad=False)
        _replace_weight(layer, packed, train.quantise, device, dtype)


def leave_on_host(blocks: Sequence[nn.Module], kind: str, device: torch.device, dtype: torch.dtype) -> None:
    """Offload a network that runs only now and then, in as little host memory as possible.

    Nothing is pinned. Weights that are not quantised stay in their mapped file, whose pages a host's ranks share.
    """
    for block in blocks:
        for layer in frozen_layers(block):
            packed = layer.weight.data
            if kind != "none":
                packed = _pack(packed.to(device, dtype), kind).cpu()
            _replace_weight(layer, packed, kind, device, dtype)


def _replace_weight(layer: nn.Linear, packed: Tensor, kind: str, device: torch.device, dtype: torch.dtype) -> None:
    placeholder = torch.zeros((), device=device, dtype=dtype).expand_as(layer.weight)
    del layer.weight
    layer.__class__ = StoredLinear
    vars(layer).update(weight=placeholder, kind=kind)
    layer.packed = packed
    activity.current().advance(0)


class StoredLinear(nn.Linear):
    """A quantised or offloaded layer. `weight` has only a shape and a dtype."""

    packed: Tensor
    """The weight itself, or if it is quantised, its values' bytes and then its scales'.

    Bytes must never be viewed as floats. Some would be NaNs, and the copies of FSDP2's all-gather on CUDA change those.
    """
    kind: str

    def forward(self, inputs: Tensor) -> Tensor:
        return _matmul(inputs.to(self.weight.dtype), self.packed, self.bias, self.kind, self.out_features, False)


def _pack(weight: Tensor, kind: str) -> Tensor:
    if not (library := import_quantiser(kind)):
        return weight
    if kind == "nf4":
        values, state = library.quantize_4bit(weight, blocksize=_NF4_GROUP, quant_type="nf4")
        scales = state.absmax
    else:
        floor = {"hp_value_lb": 1e-12} if kind == "fp8" else {}  # or a row of zeros would be divided by zero
        tensor_class = library.Float8Tensor if kind == "fp8" else library.Int8Tensor
        rows = tensor_class.from_hp(weight.float(), granularity=library.PerRow(), **floor)
        values, scales = rows.qdata, rows.scale
    return torch.cat([part.flatten().view(torch.uint8) for part in (values, scales.float())])


def _unpack(packed: Tensor, kind: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if kind == "none":
        return packed.to(dtype)
    end = shape[0] * shape[1] // (2 if kind == "nf4" else 1)
    values = packed[:end]
    scales = packed[end:].view(torch.float32)
    if kind != "nf4":
        return values.view(_VALUE_DTYPES[kind]).view(shape).to(dtype).mul_(scales[:, None])
    # With a row for each group: bitsandbytes' CPU kernel gives wrong values when a group spans two rows.
    library, groups = import_quantiser(kind), (len(scales), _NF4_GROUP)
    state = library.QuantState(scales, groups, blocksize=_NF4_GROUP, quant_type="nf4", dtype=dtype)
    return library.dequantize_4bit(values[:, None], state).view(shape)


@torch.library.custom_op("steadytune::packed_matmul", mutates_args=())
def _matmul(inputs: Tensor, packed: Tensor, bias: Tensor | None, kind: str, width: int, is_backward: bool) -> Tensor:
    if packed.device != inputs.device:
        packed = _prefetcher(inputs.device).fetch(packed)
    shape = (inputs.shape[-1], width) if is_backward else (width, inputs.shape[-1])
    weight = _unpack(packed, kind, shape, inputs.dtype)
    return nn.functional.linear(inputs, weight.t() if is_backward else weight, bias).contiguous()


@_matmul.register_fake
def _(inputs: Tensor, packed: Tensor, bias: Tensor | None, kind: str, width: int, is_backward: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], width)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, packed, _, ctx.kind, *_ = inputs
    ctx.width = values.shape[-1]
    ctx.save_for_backward(packed)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    return _matmul(gradient, *ctx.saved_tensors, None, ctx.kind, ctx.width, True), None, None, None, None, None


_matmul.register_autograd(_backward, setup_context=_remember)


class _Prefetcher:
    """Copies offloaded weights on its own stream. Python runs ahead, so the copies overlap earlier layers."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._reached: deque[torch.Event] = deque()

    def fetch(self, packed: Tensor) -> Tensor:
        computing = torch.accelerator.current_stream(self._device)
        self._reached.append(record_event(self._device))
        if len(self._reached) > _COPIES_AHEAD:  # or the copies would fill the device
            self._reached.popleft().synchronize()
        with self._stream:
            copy = packed.to(self._device, non_blocking=True)
        computing.wait_stream(self._stream)
        copy.record_stream(computing)
        return copy


_prefetcher = cache(_Prefetcher)
