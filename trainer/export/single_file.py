"""A full model in one file, as its original was published and as ComfyUI loads it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.config.schema import Precision
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.families import Family
from trainer.families.inputs import DTYPES, Tensors
from trainer.families.loading import ldm
from trainer.families.loading.single_file import DENOISER_PREFIX, ZERO_REFERENCE_TIMESTEP
from trainer.model.trained import Trained
from trainer.storage import LocalLocation
from trainer.storage.safetensors_header import encode_header

SINGLE_FILE = "model.safetensors"
_STORED_DTYPES = {"fp32": "F32", "bf16": "BF16", "fp16": "F16"}

_Rows = tuple[str, int, Tensor]
"""Some rows of a tensor in the file: its name, the number of its elements that come before them, and their values."""


def check_single_file(family: Family) -> None:
    if not family.original.exists:
        raise UsageError(
            f"A single file (export.single_file) can be written for the models that ComfyUI loads, but not for "
            f"{family.name}. Use export/pipeline."
        )
    if missing := [name for name in packed_encoders(family) if not family.files.provides(name)]:
        raise UsageError(f"A single file (export.single_file) needs the model's {missing[0]}, which is not here.")


def packed_encoders(family: Family) -> list[str]:
    """The components that the file holds beside the denoiser."""
    if family.single_file.layout:
        return [*family.latent.encoders, *family.components.text_encoders]
    return ["vae"] * family.original.with_vae


def export_single_file(config: Config, family: Family, trained: Trained, folder: LocalLocation) -> list[str]:
    original, others = family.original, _encoders_and_markers(family, trained, config.export.dtype)
    prefix = DENOISER_PREFIX if others else ""
    if family.components.denoiser_settings.get("zero_cond_t"):
        others[prefix + ZERO_REFERENCE_TIMESTEP] = torch.empty(0)
    shapes = {prefix + name: original.shape_of(stack) for name, stack in original.tensors.items()}
    shapes |= {name: tuple(tensor.shape) for name, tensor in others.items()}
    denoiser_rows = _denoiser_rows(family, trained, prefix, config.export.dtype)
    rows = chain(denoiser_rows, ((name, 0, tensor) for name, tensor in others.items()))
    metadata = describe_export(config, family, trained, is_lora=False)
    metadata["modelspec.implementation"] = "sgm" if family.single_file.layout else "original"
    (folder / SINGLE_FILE).replace_by(partial(_write, shapes, rows, config.export.dtype, metadata))
    return [SINGLE_FILE]


def _encoders_and_markers(family: Family, trained: Trained, precision: Precision) -> Tensors:
    layout, settings = family.single_file.layout, family.components.denoiser_settings
    tensors: Tensors = {}
    for component in packed_encoders(family):
        state = trained.full_state(family, component, DTYPES[precision])
        weights = {name: cast_for_export(name, tensor, precision) for name, tensor in state}
        tensors |= layout(component, weights, settings) if layout else ldm.vae_layout(weights)
    scheduler = family.components.scheduler_config
    markers = {
        "v_pred": scheduler.get("prediction_type") == "v_prediction",
        "ztsnr": scheduler.get("rescale_betas_zero_snr"),
    }
    return tensors | {name: torch.empty(0) for name, applies in markers.items() if applies}


def _denoiser_rows(family: Family, trained: Trained, prefix: str, precision: Precision) -> Iterator[_Rows]:
    original = family.original
    homes = {part: name for name, stack in original.tensors.items() for part in stack.parts}
    for part, tensor in trained.full_state(family, family.denoiser, DTYPES[precision]):
        stack = original.tensors[homes[part]]
        start = sum(original.shapes[earlier].numel() for earlier in stack.parts[: stack.parts.index(part)])
        yield prefix + homes[part], start, stack.reordered(tensor)


def _write(
    shapes: Mapping[str, tuple[int, ...]],
    rows: Iterable[_Rows],
    precision: Precision,
    metadata: dict[str, str],
    file: Path,
) -> None:
    """Write a safetensors file piece by piece. The library would need it all in memory, up to 129 GB in fp32."""
    entries, starts, end, width = {}, {}, 0, DTYPES[precision].itemsize
    for name, shape in sorted(shapes.items()):
        starts[name], end = end, end + math.prod(shape) * width
        entries[name] = {"dtype": _STORED_DTYPES[precision], "shape": shape, "data_offsets": (starts[name], end)}
    with file.open("wb") as stream:
        data_start = stream.write(encode_header(entries | {"__metadata__": metadata}))
        for name, start, values in rows:
            stream.seek(data_start + starts[name] + start * width)
            stream.write(cast_for_export(name, values.float(), precision).flatten().view(torch.uint8).numpy().data)
            activity.current().advance(0)
