"""The tensors of a .safetensors or GGUF file: listing them from its header, reading them, and widening scaled fp8."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.base.optional_imports import import_extra
from trainer.base.text import brief
from trainer.storage import LocalLocation, explaining

GGUF = "GGUF"
"""The `dtype` of the tensors that GGUF stores in quantised blocks."""
SCALED_FP8_METHODS = ("compressed-tensors", "fbgemm_fp8", "fp8", "modelopt")
"""The values of `quant_method` in a config whose weights may be scaled fp8."""

_WIDE_DTYPES = ("F64", "F32", "BF16", "F16")
_SCALE = re.compile(r"\.(scale_weight|weight_scale|weight_scale_inv)$")  # the last multiplies too, despite its name
_FP8_MARKER = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_input|input_scale)$")
_OTHER_QUANTISATION = re.compile(
    r"absmax|qweight|qdata|weight_packed|weight_scale_2|pre_quant_scale|zero_point|\._data$|\.SCB$"
)


class StoredTensor(NamedTuple):
    """A tensor as a file's header lists it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    """In safetensors' spelling, such as `BF16` or `F8_E4M3`."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith(("F8_E4M3", "F8_E5M2"))


StoredTensors = dict[str, StoredTensor]


class TensorListing(NamedTuple):
    tensors: StoredTensors
    metadata: dict[str, str]


def list_tensors(file: Path, key: str) -> TensorListing:
    """Read a file's header, and none of its tensors. `key` is the config key that names the file, for messages."""
    with explaining("read", file), LocalLocation(file).open() as stream:
        stream.read(1)  # safetensors reports any file that it cannot open as missing
    with _explaining_damage(file, key):
        if _is_gguf(file):
            return TensorListing(_list_gguf(file), {})
        with safe_open(file, "pt", backend="pread") as opened:
            tensors = {}
            for name in opened.keys():  # noqa: SIM118
                unread = opened.get_slice(name)
                tensors[name] = StoredTensor(file, name, tuple(unread.get_shape()), unread.get_dtype())
            return TensorListing(tensors, opened.metadata() or {})


def read_tensors(tensors: list[StoredTensor], key: str) -> Iterator[tuple[StoredTensor, Tensor]]:
    """Read these tensors one at a time, file by file. GGUF's blocks are widened to fp32."""
    for file, in_file in groupby(sorted(tensors), lambda stored: stored.file):
        read = _read_gguf if _is_gguf(file) else _read_safetensors
        with _explaining_damage(file, key):
            yield from read(file, list(in_file))


@contextmanager
def _explaining_damage(file: Path, key: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, NotImplementedError, OSError, SafetensorError, ValueError) as error:
        raise UsageError(f"{key}: cannot read {file}. Is its download complete? {brief(error)}") from None


def _read_safetensors(file: Path, tensors: list[StoredTensor]) -> Iterator[tuple[StoredTensor, Tensor]]:
    # torch maps files copy-on-write, which Linux refuses for one that is larger than the host's memory.
    can_be_mapped = file.stat().st_size < psutil.virtual_memory().total
    with safe_open(file, "pt", backend="mmap" if can_be_mapped else "pread") as opened:
        for stored in tensors:
            yield stored, opened.get_tensor(stored.name)


def _is_gguf(file: Path) -> bool:
    return file.suffix.lower() == ".gguf"


def _import_gguf() -> Any:
    return import_extra("gguf", "gguf", "A GGUF file")


def _list_gguf(file: Path) -> StoredTensors:
    reader = _import_gguf().GGUFReader(file)
    tensors = {}
    for tensor in reader.tensors:
        # GGUF lists the axes backwards. ComfyUI-GGUF also reshapes kernels into whole blocks, and notes their shapes.
        noted_shape = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = noted_shape.contents() if noted_shape else tensor.shape[::-1]
        dtype = tensor.tensor_type.name if tensor.tensor_type.name in ("F32", "F16", "BF16") else GGUF
        tensors[tensor.name] = StoredTensor(file, tensor.name, tuple(map(int, shape)), dtype)
    return tensors


def _read_gguf(file: Path, tensors: list[StoredTensor]) -> Iterator[tuple[StoredTensor, Tensor]]:
    gguf = _import_gguf()
    by_name = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for stored in tensors:
        tensor = by_name[stored.name]
        yield stored, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(stored.shape)


# Scaled fp8: a weight is its stored value times a scale, of which there is one for each tensor, row or block.


def is_fp8_scale(name: str) -> bool:
    return _SCALE.search(name) is not None


def is_fp8_marker(name: str) -> bool:
    """Whether a tensor only says how to multiply in fp8, and so means nothing once the weights are widened."""
    return _FP8_MARKER.search(name) is not None


def split_scales(tensors: StoredTensors) -> tuple[StoredTensors, StoredTensors]:
    """Return the weights, and the fp8 scales under their weights' names. Raises ValueError for other quantisation."""
    weights = {name: stored for name, stored in tensors.items() if not (is_fp8_scale(name) or is_fp8_marker(name))}
    scales = {_SCALE.sub(".weight", name): stored for name, stored in tensors.items() if is_fp8_scale(name)}
    for name, weight in weights.items():
        is_readable = weight.dtype in (*_WIDE_DTYPES, GGUF) or weight.is_fp8
        if (name.endswith("weight") and not is_readable) or _OTHER_QUANTISATION.search(name):
            raise ValueError(f"{weight.name} is {weight.dtype}")
    for name, scale in scales.items():
        if name not in weights:
            raise ValueError(f"{scale.name} has no weight")
        if scale.dtype not in _WIDE_DTYPES or _scales_by_axis(scale.shape, weights[name].shape) is None:
            raise ValueError(f"{scale.name} is {scale.dtype} {list(scale.shape)}, for {list(weights[name].shape)}")
    if scales and not any(weight.is_fp8 for weight in weights.values()):  # they may have been applied already
        raise ValueError(f"it has scales such as {min(scales.values()).name}, but no fp8 weights")
    return weights, scales


def apply_scale(weight: Tensor, scale: Tensor) -> Tensor:
    """A scaled fp8 weight's value, in fp32."""
    counts = _scales_by_axis(tuple(scale.shape), tuple(weight.shape))
    assert counts is not None
    blocked_shape: list[int] = []
    scale_shape: list[int] = []
    for blocks, length in zip(counts, weight.shape, strict=True):
        blocked_shape += [blocks, length // blocks]
        scale_shape += [blocks, 1]
    return (weight.float().reshape(blocked_shape) * scale.float().reshape(scale_shape)).reshape(weight.shape)


def _scales_by_axis(scale_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The number of scales along each of a weight's axes, or None if they do not tile it.

    For a weight of (64, 32), a scale of () gives (1, 1), one of (64,) gives (64, 1), and one of (3,) gives None.
    """
    axes = len(weight_shape)
    padded = scale_shape + (1,) * axes
    counts = padded[:axes]
    has_further_axes = any(length != 1 for length in padded[axes:])
    tiles = all(count and length % count == 0 for count, length in zip(counts, weight_shape, strict=True))
    return counts if tiles and not has_further_axes else None
