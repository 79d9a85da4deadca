"""Scaled fp8: a weight is its stored value times a scale, of which there is one per tensor, row or block."""

import re

from torch import Tensor

from trainer.families.loading.headers import GGUF, Stored

METHODS = ("compressed-tensors", "fbgemm_fp8", "fp8", "modelopt")
"""The values of `quant_method` in a config whose weights may be scaled fp8."""

_SCALE = re.compile(r"\.(scale_weight|weight_scale|weight_scale_inv)$")  # the last multiplies too, despite its name
_FOR_FP8_KERNELS = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_input|input_scale)$")
_OTHER_SCHEMES = re.compile(
    r"absmax|qweight|qdata|weight_packed|weight_scale_2|pre_quant_scale|zero_point|\._data$|\.SCB$"
)
_WIDE = ("F64", "F32", "BF16", "F16")


def is_scale(name: str) -> bool:
    return _SCALE.search(name) is not None


def is_marker(name: str) -> bool:
    """Whether a tensor only says how to multiply in fp8, and so means nothing once the weights are widened."""
    return _FOR_FP8_KERNELS.search(name) is not None


def is_fp8(stored: Stored) -> bool:
    return stored.dtype.startswith(("F8_E4M3", "F8_E5M2"))


def split_scales(tensors: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The weights, and the scales by their weights' names. Raises ValueError for any other quantisation."""
    weights = {name: stored for name, stored in tensors.items() if not (is_scale(name) or is_marker(name))}
    scales = {_SCALE.sub(".weight", name): stored for name, stored in tensors.items() if is_scale(name)}
    for name, weight in weights.items():
        is_packed = name.endswith("weight") and weight.dtype not in (*_WIDE, GGUF) and not is_fp8(weight)
        if is_packed or _OTHER_SCHEMES.search(name):
            raise ValueError(f"{weight.name} is {weight.dtype}")
    for name, scale in scales.items():
        if name not in weights:
            raise ValueError(f"{scale.name} has no weight")
        if scale.dtype not in _WIDE or _blocks(scale.shape, weights[name].shape) is None:
            raise ValueError(f"{scale.name} is {scale.dtype} {list(scale.shape)}, for {list(weights[name].shape)}")
    if scales and not any(map(is_fp8, weights.values())):  # they may have been applied already
        raise ValueError(f"it has scales such as {min(scales.values()).name}, but no fp8 weights")
    return weights, scales


def widened(weight: Tensor, scale: Tensor) -> Tensor:
    """The weight's value, in fp32."""
    blocks = _blocks(tuple(scale.shape), tuple(weight.shape))
    assert blocks is not None
    axes = [length for count, side in zip(blocks, weight.shape, strict=True) for length in (count, side // count)]
    factors = scale.float().reshape([length for count in blocks for length in (count, 1)])
    return (weight.float().reshape(axes) * factors).reshape(weight.shape)


def _blocks(scale: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...] | None:
    """The number of scales along each of the weight's axes, or None if they do not tile it."""
    padded = scale + (1,) * len(weight)
    blocks, rest = padded[: len(weight)], padded[len(weight) :]
    tiles = all(count and side % count == 0 for count, side in zip(blocks, weight, strict=True))
    return blocks if tiles and set(rest) <= {1} else None
