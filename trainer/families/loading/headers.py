"""The tensors of a .safetensors or GGUF file: listed from its header alone, and read only on request."""

import math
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
from trainer.base.extras import import_extra
from trainer.base.text import brief
from trainer.storage import LocalLocation, explaining

GGUF = "GGUF"
"""The dtype of the tensors that GGUF stores in quantised blocks."""


class Stored(NamedTuple):
    """One tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    """In safetensors' spelling, such as `BF16` or `F8_E4M3`."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def open_header(file: Path, key: str) -> Header:
    """`key` is the config key, for messages."""
    with explaining("read", file), LocalLocation(file).open() as stream:
        stream.read(1)  # safetensors reports any file that it cannot open as missing
    with _explaining_damage(file, key):
        if _is_gguf(file):
            return Header(_list_gguf(file), {})
        with safe_open(file, "pt", backend="pread") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            tensors = {name: Stored(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
            return Header(tensors, opened.metadata() or {})


def read_tensors(tensors: list[Stored], key: str) -> Iterator[tuple[Stored, Tensor]]:
    for file, group in groupby(sorted(tensors), lambda stored: stored.file):
        with _explaining_damage(file, key):
            if _is_gguf(file):
                yield from _read_gguf(file, list(group))
                continue
            with safe_open(file, "pt", backend="mmap" if _can_be_mapped(file.stat().st_size) else "pread") as opened:
                yield from ((stored, opened.get_tensor(stored.name)) for stored in group)


def _can_be_mapped(size: int) -> bool:
    """torch maps files copy-on-write, which Linux refuses for one that is larger than the host's memory."""
    return size < psutil.virtual_memory().total


@contextmanager
def _explaining_damage(file: Path, key: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, NotImplementedError, OSError, SafetensorError, ValueError) as error:
        raise UsageError(f"{key}: cannot read {file}. Is its download complete? {brief(error)}") from None


def _is_gguf(file: Path) -> bool:
    return file.suffix.lower() == ".gguf"


def _gguf() -> Any:
    return import_extra("gguf", "gguf", "A GGUF file")


def _list_gguf(file: Path) -> dict[str, Stored]:
    reader, tensors = _gguf().GGUFReader(file), {}
    for tensor in reader.tensors:
        # GGUF lists the axes backwards. ComfyUI-GGUF also reshapes kernels into whole blocks, and notes their shapes.
        original, kind = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}"), tensor.tensor_type.name
        shape = tuple(map(int, original.contents() if original else tensor.shape[::-1]))
        tensors[tensor.name] = Stored(file, tensor.name, shape, kind if kind in ("F32", "F16", "BF16") else GGUF)
    return tensors


def _read_gguf(file: Path, tensors: list[Stored]) -> Iterator[tuple[Stored, Tensor]]:
    found = {tensor.name: tensor for tensor in _gguf().GGUFReader(file).tensors}
    for stored in tensors:
        tensor = found[stored.name]
        yield stored, torch.tensor(_gguf().dequantize(tensor.data, tensor.tensor_type)).reshape(stored.shape)
