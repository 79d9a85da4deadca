"""The memory that training takes on one device, worked out on tensors that have shapes and no data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.config import Config
from trainer.data.buckets import View
from trainer.families.base import DTYPES, Family
from trainer.training.denoiser import make_trainable
from trainer.training.optimizer import STATE_BYTES_PER_PARAMETER
from trainer.training.tuning import bytes_to_train


@dataclass(frozen=True)
class Footprint:
    precision: str
    trained_weights: int
    weight_bytes: int
    optimizer_bytes: int
    """With the gradients."""
    activation_bytes: int
    """Of one micro-batch from the largest bucket, without gradient checkpointing."""


def estimate_footprint(config: Config, family: Family, height: int, width: int) -> Footprint:
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    dtype = DTYPES[precision]
    with torch.device("meta"):
        denoiser = make_trainable(family.build_without_weights(family.denoiser), family, config).to(dtype)
        noisy = torch.empty(1, *family.latent_shape(height, width), dtype=dtype)
        text = {name: torch.empty(1, *shape, dtype=dtype) for name, shape in family.text_shapes().items()}
        inputs = noisy, torch.zeros(1), text, torch.zeros(1, len(View._fields))
    trained = sum(parameter.numel() for parameter in denoiser.parameters() if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in denoiser.parameters()) - trained
    with _FusedAttention():
        step = bytes_to_train(denoiser, partial(family.predict, denoiser, *inputs), config.train.batch_size)
    state = trained * STATE_BYTES_PER_PARAMETER
    casts = 0 if precision == "fp32" else trained * dtype.itemsize
    return Footprint(precision, trained, frozen * dtype.itemsize + trained * 4, state, step - state + casts)


class _FusedAttention(TorchFunctionMode):
    """Without data, torch takes the textbook path, which keeps the whole attention matrix. No real device does."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _KeepInputsAndOutput.apply(
                *args[:3], *(kwargs[name] for name in ("query", "key", "value")[len(args) :])
            )
        return function(*args, **kwargs or {})


class _KeepInputsAndOutput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        context.save_for_backward(query, key, value, output)
        return output
