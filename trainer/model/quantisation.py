"""Frozen linear layers that are quantised or offloaded to host memory, and restored only during one matmul.

The matmul is one operator, whose backward pass restores the weight again. Autograd and the compiler would otherwise
keep the restored weight in between, which is all the memory that was to be saved.
"""

from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainer import activity
from trainer.config.schema import TrainConfig
from trainer.devices import pinned, record_event
from trainer.extras import import_extra
from trainer.model.activation_checkpointing import is_among

_NF4_GROUP = 64  # weights that share a scale
_BYTES_PER_WEIGHT = {"int8": 1.0, "fp8": 1.0, "nf4": 0.5 + 4 / _NF4_GROUP}
_COPIES_AHEAD = 4


def import_quantiser(kind: str) -> Any:
    module = {"int8": "torchao.quantization", "fp8": "torchao.quantization", "nf4": "bitsandbytes.functional"}.get(kind)
    return module and import_extra(module, "quantise", f"train.quantise {kind}")


def frozen_layers(block: nn.Module) -> list[nn.Linear]:
    layers = (layer for name, layer in block.named_modules() if type(layer) is nn.Linear and "lora_" not in name)
    return [layer for layer in layers if not layer.weight.requires_grad and layer.weight.numel() % _NF4_GROUP == 0]


def bytes_on_device(weights_by_block: Sequence[int], train: TrainConfig, dtype: torch.dtype) -> int:
    """The bytes of the blocks' `frozen_layers` that `compress_frozen_layers` leaves on the device."""
    staying = sum(n for number, n in enumerate(weights_by_block) if not is_among(number, train.offload_blocks))
    return int(staying * _BYTES_PER_WEIGHT.get(train.quantise, dtype.itemsize))


def compress_frozen_layers(
    blocks: Sequence[nn.Module], train: TrainConfig, device: torch.device, dtype: torch.dtype
) -> None:
    """Quantise or offload one layer at a time, so that the device never holds the model at its full size."""
    for number, block in enumerate(blocks):
        is_offloaded = is_among(number, train.offload_blocks)
        for layer in frozen_layers(block) if is_offloaded or train.quantise != "none" else ():
            parts = _pack(layer.weight.data.to(device, dtype, copy=True), train.quantise)
            if is_offloaded:
                parts = [pinned(part.cpu(), device) for part in parts]
            placeholder = torch.zeros((), device=device, dtype=dtype).expand_as(layer.weight)
            del layer.weight
            layer.__class__ = StoredLinear
            vars(layer).update(weight=placeholder, parts=parts, kind=train.quantise)
            activity.current().advance(0)


class StoredLinear(nn.Linear):
    """A quantised or offloaded layer. `weight` has only a shape and a dtype, and `to` never moves `parts`."""

    parts: list[Tensor]
    kind: str

    def forward(self, inputs: Tensor) -> Tensor:
        return _matmul(inputs.to(self.weight.dtype), self.parts, self.bias, self.kind, self.out_features, False)


def _pack(weight: Tensor, kind: str) -> list[Tensor]:
    if not (library := import_quantiser(kind)):
        return [weight]
    if kind == "nf4":
        values, state = library.quantize_4bit(weight, blocksize=_NF4_GROUP, quant_type="nf4")
        return [values, state.absmax]
    if kind == "int8":
        packed = library.Int8Tensor.from_hp(weight.float(), granularity=library.PerRow())
    else:  # without the bound, a row of zeros would be divided by zero
        packed = library.Float8Tensor.from_hp(weight.float(), granularity=library.PerRow(), hp_value_lb=1e-12)
    return [packed.qdata, packed.scale]


def _unpack(parts: list[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    if kind == "none":
        return parts[0]
    values, scales = parts
    if kind != "nf4":
        return values.to(dtype).mul_(scales)
    library = import_quantiser(kind)
    # With a row for each group: bitsandbytes' CPU kernel gives wrong values when a group spans two rows.
    state = library.QuantState(scales, (len(scales), _NF4_GROUP), blocksize=_NF4_GROUP, quant_type="nf4", dtype=dtype)
    return library.dequantize_4bit(values, state)


@torch.library.custom_op("steadytune::stored_product", mutates_args=())
def _matmul(
    inputs: Tensor, parts: list[Tensor], bias: Tensor | None, kind: str, width: int, is_backward: bool
) -> Tensor:
    if parts[0].device != inputs.device:
        parts = _prefetcher(inputs.device).fetch(parts)
    weight = _unpack(parts, kind, inputs.dtype)
    weight = weight.view(-1, width).t() if is_backward else weight.view(width, -1)
    return nn.functional.linear(inputs, weight, bias).contiguous()


@_matmul.register_fake
def _(inputs: Tensor, parts: list[Tensor], bias: Tensor | None, kind: str, width: int, is_backward: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], width)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, parts, _, ctx.kind, *_ = inputs
    ctx.width = values.shape[-1]
    ctx.save_for_backward(*parts)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    parts = list(ctx.saved_tensors)
    return _matmul(gradient, parts, None, ctx.kind, ctx.width, True), [None] * len(parts), None, None, None, None


_matmul.register_autograd(_backward, setup_context=_remember)


class _Prefetcher:
    """Copies offloaded weights on its own stream. Python runs ahead, so the copies overlap earlier layers."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._reached: deque[torch.Event] = deque()

    def fetch(self, parts: list[Tensor]) -> list[Tensor]:
        computing = torch.accelerator.current_stream(self._device)
        self._reached.append(record_event(self._device))
        if len(self._reached) > _COPIES_AHEAD:  # or the copies would fill the device
            self._reached.popleft().synchronize()
        with self._stream:
            copies = [part.to(self._device, non_blocking=True) for part in parts]
        computing.wait_stream(self._stream)
        for copy in copies:
            copy.record_stream(computing)
        return copies


_prefetcher = cache(_Prefetcher)
