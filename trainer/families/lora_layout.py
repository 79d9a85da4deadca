"""A family's LoRA conventions: which layers can have adapters, and how other programs name and load them."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from trainer.base.errors import UsageError
from trainer.families.inputs import Tensors
from trainer.families.loading.components import Components
from trainer.families.loading.original import OriginalLayout
from trainer.families.lora import (
    MAGNITUDE,
    Adapter,
    AnyAdapter,
    Dora,
    Hadamard,
    Lora,
    adapter_from,
    fuse,
    is_text_layer,
    kohya_layout,
    peft_layout,
    peft_name,
)

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")


class LoraLayout:
    targets: tuple[str, ...] = ATTENTION
    """The default of `lora.targets`."""
    never_targeted: ClassVar[tuple[str, ...]] = ()
    """The layers that get an adapter only from `lora.init_from`."""
    comfy_prefix: str | None = "transformer."
    """The prefix under which ComfyUI knows diffusers' layer names, or None if ComfyUI lacks the family."""
    comfy_naming: Literal["diffusers", "original", "kohya"] = "diffusers"
    """Whose names for the layers ComfyUI's file has."""

    def __init__(self, components: Components, original: OriginalLayout) -> None:
        self._components, self._original = components, original

    @cached_property
    def layers(self) -> dict[str, torch.Size]:
        """The denoiser's layers that can have an adapter, with their weights' shapes."""
        modules = self._components.on_meta_device(self._components.denoiser).named_modules()
        return {name: layer.weight.shape for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}

    @property
    def text_layers(self) -> dict[str, torch.Size]:
        """The text encoders' layers that can have an adapter. Empty if this family cannot train them."""
        return {}

    @property
    def metadata(self) -> dict[str, str]:
        """The family's own entries for a LoRA file's header."""
        return {}

    def check_file(self, origin: str, metadata: Mapping[str, str]) -> None:
        """Refuse a LoRA file whose name or header shows that it is for another model with the same layers."""

    def locate(self, layer: str) -> tuple[str, str]:
        """A layer's component, and its name in that component."""
        component, _, name = layer.partition(".")
        return (component, name) if is_text_layer(layer) else (self._components.denoiser, layer)

    def check_fits(self, lora: Lora, origin: str) -> None:
        for name, adapter in lora.items():
            shape = self._among(name).get(name)
            if not (shape and adapter.fits(shape)):
                raise UsageError(
                    f"{origin} is not a LoRA for this {self._components.family} model: its {name} does not fit."
                )

    def without_loha(self, lora: Lora) -> Lora:
        """The adapters as diffusers can load them."""
        return {name: a.as_lora(self._among(name)[name]) if isinstance(a, Hadamard) else a for name, a in lora.items()}

    def from_own_file(self, tensors: Tensors) -> Lora:
        """The adapters in an exported file for diffusers, which may be of any kind."""
        tensors = {name.replace(f"{MAGNITUDE}.weight", MAGNITUDE): tensor for name, tensor in tensors.items()}
        stored = sorted({re.sub(r"\.lo(ra|kr)_.*", "", name) for name in tensors})
        layers = self.layers | (self.text_layers if any(map(is_text_layer, stored)) else {})
        known = {peft_name(layer, f"{self._components.denoiser}."): layer for layer in layers}
        return {known.get(name, name): adapter_from(tensors, name) for name in stored}

    def for_comfy(self, lora: Lora) -> Tensors:
        """The tensors of ComfyUI's file. It patches its fused layers slice by slice."""
        if self.comfy_naming == "kohya":
            return kohya_layout(lora)
        if self.comfy_naming == "original":
            return self._with_original_names(lora)
        adapters = dict(lora)
        for stack in self._original.layers.values():
            # Where the original's halves are swapped, ComfyUI swaps what an adapter adds, but not a DoRA's scale.
            if isinstance(dora := adapters.get(stack.parts[0]), Dora):
                adapters[stack.parts[0]] = dora._replace(magnitude=stack.reordered(dora.magnitude))
        renamed = {self.comfy_name(layer): adapter for layer, adapter in adapters.items()}
        return peft_layout(renamed, self.comfy_prefix or "")

    def comfy_name(self, layer: str) -> str:
        """The name by which ComfyUI knows one of diffusers' layers."""
        return layer

    def load_into(self, models: dict[str, Any], source: str | Tensors, *, is_lokr: bool, **options: Any) -> None:
        """Load a folder into these components, or a state dict into the denoiser, with diffusers' own loader."""
        denoiser = self._components.denoiser
        if is_lokr or not isinstance(source, str):  # most pipelines refuse a LoKr, and some a quantised base
            models[denoiser].load_lora_adapter(source, prefix=denoiser, **options)
        else:
            self._components.assemble(models).load_lora_weights(source, **options)

    def usage(self, arguments: str, *, is_lokr: bool) -> list[str]:
        """The lines of Python that do as `load_into` does, for the model card."""
        denoiser = self._components.denoiser
        if is_lokr:
            return [f'pipeline.{denoiser}.load_lora_adapter({arguments}, prefix="{denoiser}")']
        return [f"pipeline.load_lora_weights({arguments})"]

    def _among(self, layer: str) -> dict[str, torch.Size]:
        """A host that only trains may lack the text encoders, so they are asked only about their own layers."""
        return self.text_layers if is_text_layer(layer) else self.layers

    def _with_original_names(self, lora: Lora) -> Tensors:
        """ComfyUI's file with the original's names. Only a plain LoRA's q, k and v can be fused; others keep theirs."""
        renamed, sliced = dict[str, AnyAdapter](), dict[str, AnyAdapter]()
        for name, stack in self._original.layers.items():
            found = {part: lora[part] for part in stack.parts if part in lora}
            if plain := {part: adapter for part, adapter in found.items() if isinstance(adapter, Adapter)}:
                down, up = fuse([plain.get(part) for part in stack.parts])
                renamed[name] = Adapter(down, stack.reordered(up))
            elif len(stack.parts) > 1:
                sliced |= found
            elif found:
                renamed[name] = found[stack.parts[0]]
        return peft_layout(renamed, "diffusion_model.") | peft_layout(sliced, self.comfy_prefix or "")
