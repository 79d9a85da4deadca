"""The memory that training takes on one device, worked out on tensors that have shapes and no data."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.config import Config
from trainer.data.buckets import View
from trainer.families.base import DTYPES, Family
from trainer.training.adapters import Ranks
from trainer.training.networks import Networks
from trainer.training.optimizer import state_bytes_per_weight

Shape = tuple[int, ...]

_HEADROOM = 1.25  # for the backward pass's own tensors, and the allocator's fragments


@dataclass(frozen=True)
class Footprint:
    """Before any sharding."""

    precision: str
    trained_weights: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """Of one micro-batch, without gradient checkpointing."""


def estimate_footprint(config: Config, family: Family, ranks: Ranks, latent: Shape) -> Footprint:
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    dtype = DTYPES[precision]
    with torch.device("meta"):
        networks = Networks(family, config, ranks, family.build_without_weights).to(dtype)
        text = family.stack_text(
            [{name: torch.empty(shape, dtype=dtype) for name, shape in family.text_shapes().items()}]
        )
        inputs = torch.empty(1, *latent, dtype=dtype), torch.zeros(1), text, torch.zeros(1, len(View._fields))
    trained = sum(parameter.numel() for parameter in networks.trained_parameters().values())
    frozen, denoiser = sum(parameter.numel() for parameter in networks.parameters()) - trained, networks.denoiser
    with _AsOnAGpu():
        activations = saved_bytes(denoiser, partial(family.predict, denoiser, *inputs)) * config.train.batch_size
    casts = 0 if precision == "fp32" else trained * dtype.itemsize
    return Footprint(
        precision,
        trained,
        weight_bytes=frozen * dtype.itemsize + trained * 4,
        gradient_bytes=trained * 4,
        optimizer_bytes=trained * state_bytes_per_weight(config),
        activation_bytes=int((activations + casts) * _HEADROOM),
    )


def saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """Add up what autograd would keep for the backward pass, besides the weights, without keeping it."""
    seen, total = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters()), 0

    def measure(tensor: Tensor) -> None:
        nonlocal total
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda _: torch.empty(0)):
        forward()
    return total


class _AsOnAGpu(TorchFunctionMode):
    """There, attention never keeps its whole matrix, and autocast runs the norms in fp32."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            named = (kwargs[name] for name in ("query", "key", "value")[len(args) :])
            return _KeepInputsAndOutput.apply(*args[:3], *named)
        if function in (nn.functional.layer_norm, nn.functional.group_norm):
            return function(args[0].float(), *args[1:], **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


class _KeepInputsAndOutput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        context.save_for_backward(query, key, value, output)
        return output
