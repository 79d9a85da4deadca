"""From a component's files to the library's object."""

import inspect
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from trainer import activity
from trainer.errors import UsageError
from trainer.extras import EAGERLY_IMPORTED
from trainer.families.loading.files import ModelFiles


def load_component(files: ModelFiles, component: str, dtype: torch.dtype | None) -> Any:
    component_class = files.class_of(component)
    paths = files.fetch(component)
    folder = paths[0].parent
    with activity.phase(f"loading {component}"):
        try:
            if not issubclass(component_class, nn.Module):
                return component_class.from_pretrained(folder)
            if (files.config(component).get("quantization_config") or {}).get("quant_method") in EAGERLY_IMPORTED:
                raise UsageError(f"{folder} is quantised. Use the original, and set train.quantise to hold it small.")
            model, report = component_class.from_pretrained(
                folder,
                variant=files.variant(component),
                dtype=dtype or _stored_dtype(paths),
                use_safetensors=True,
                output_loading_info=True,
            )
        except (OSError, SafetensorError, ValueError) as error:
            raise UsageError(f"Cannot load {folder}. Is its download complete? {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}.")
    return model.requires_grad_(False)


def settings_of(files: ModelFiles, component: str) -> dict[str, Any]:
    """Its config, with the defaults that a file leaves out if it is older than they are."""
    parameters = inspect.signature(files.class_of(component).__init__).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | files.config(component)


def _stored_dtype(paths: list[Path]) -> torch.dtype:
    """fp32 for a mixture, since it holds them all exactly."""
    found = set()
    for path in (path for path in paths if path.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floating = "+".join(sorted(found & {"F32", "BF16", "F16"}))
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(floating, torch.float32)
