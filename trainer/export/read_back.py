"""Reading an exported LoRA file back, to prove that it holds what was trained."""

import logging
from typing import Any

import safetensors.torch
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from trainer.base.errors import RunError, UsageError
from trainer.base.text import brief
from trainer.families import Family
from trainer.families.inputs import Tensors
from trainer.families.lora import Adapter, Lora, adapter_from, flat_layout, is_text_layer, stored_name
from trainer.methods.lora.files import parse_lora
from trainer.storage import LocalLocation
from trainer.storage.local import scratch_folder

# diffusers warns that a LoRA has nothing for the text encoders even of a pipeline that has none.
logging.getLogger("diffusers.loaders.lora_base").addFilter(lambda record: "to NoneType" not in record.getMessage())


def check_outputs(family: Family, file: LocalLocation, expected: dict[str, Adapter]) -> None:
    """Compares what each layer adds to a few random inputs, since a layout may fuse and split the matrices."""
    found = parse_lora(family, file.read(), file.path.name, with_text=any(map(is_text_layer, expected)))
    generator = torch.Generator().manual_seed(0)
    for layer, adapter in sorted((found | expected).items()):
        inputs = torch.randn(adapter.down[0].numel(), 4, generator=generator)
        ours, theirs = (lora[layer].times(inputs) if layer in lora else torch.zeros(()) for lora in (expected, found))
        if not ours.norm().isfinite():
            remedy = (
                "Export an earlier one with `steadytune export --checkpoint`, and lower optimizer.lr for the next run."
            )
            raise RunError(f"The weights of {layer} have diverged in this checkpoint. {remedy}")
        if not (ours - theirs).norm() <= 1e-4 * ours.norm():
            raise _misread(file, layer)


def check_in_diffusers(family: Family, file: LocalLocation, expected: Lora, metadata: dict[str, str]) -> None:
    found = flat_layout(_as_diffusers_loads(family, safetensors.torch.load(file.read()), metadata, file.path.name))
    for name, tensor in flat_layout(expected).items():
        if name not in found or not torch.equal(found[name], tensor.float()):
            raise _misread(file, name)


def _as_diffusers_loads(family: Family, tensors: Tensors, metadata: dict[str, str], origin: str) -> Lora:
    parts = {family.denoiser: _with_dummy_weights(family.components.on_meta_device(family.denoiser))}
    if any(map(is_text_layer, tensors)):
        parts |= {name: family.components.load(name, torch.float32) for name in family.components.text_encoders}
    with scratch_folder() as scratch, torch.random.fork_rng(devices=[]):
        safetensors.torch.save_file(tensors, scratch.path / "lora.safetensors", metadata)  # which may hold alpha
        options = {"weight_name": "lora.safetensors", "adapter_name": "read"}
        try:
            family.lora.load_into(parts, str(scratch), is_lokr=any(".lokr_" in name for name in tensors), **options)
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"diffusers cannot load {origin}: {brief(error)}") from None
    return {
        name: adapter_from(
            {stored_name(key, "read"): p.data for key, p in layer.named_parameters(name)}, name, layer.scaling["read"]
        )
        for component, model in parts.items()
        for name, layer in model.named_modules(prefix=component * is_text_layer(component))
        if isinstance(layer, BaseTunerLayer)
    }


def _with_dummy_weights(model: Any) -> Any:
    """The meta model on the CPU, with every weight a view of one zero, so that it takes no memory."""
    views = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in model.state_dict().items()}
    nn.Module.load_state_dict(model.requires_grad_(False), views, assign=True)
    return model


def _misread(file: LocalLocation, layer: str) -> RunError:
    return RunError(
        f"{file.path.name} reads back with other weights for {layer} than were trained. The checkpoint is safe."
    )
