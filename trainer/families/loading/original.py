"""The names that a denoiser's tensors have in its original repository, which single files and ComfyUI keep.

diffusers converts only from those names. The way back is found by running its converter on numbered rows.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.families.loading import ldm
from trainer.families.loading.components import Components
from trainer.families.loading.conversion import FLUX1_FUSED_ROWS, LAYOUTS
from trainer.families.loading.single_file import DENOISER_PREFIX

_ROWS = FLUX1_FUSED_ROWS  # which the other converters can cut in halves and thirds
_STREAMS = ("img", "txt")


class Stack(NamedTuple):
    """One of the original's tensors, which stacks the rows of these of diffusers', such as q, k and v."""

    parts: tuple[str, ...]
    is_swapped: bool = False
    """Whether its halves are in the other order: (shift, scale), where diffusers has (scale, shift)."""

    def reordered(self, rows: Tensor) -> Tensor:
        """The rows in the original's order if they were in diffusers', and the reverse."""
        return rows.roll(len(rows) // 2, dims=0) if self.is_swapped else rows


class OriginalLayout:
    def __init__(self, components: Components) -> None:
        self._components = components

    @property
    def exists(self) -> bool:
        return self._class_name in _HINTS or self._class_name == "UNet2DConditionModel"

    @property
    def with_vae(self) -> bool:
        """Whether a transformer's single file is published with the VAE in it, and not alone."""
        return self._class_name == "SD3Transformer2DModel"

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shapes of the denoiser's tensors, by their names in diffusers."""
        state = self._components.on_meta_device(self._components.denoiser).state_dict()
        return {name: tensor.shape for name, tensor in state.items()}

    @cached_property
    def tensors(self) -> dict[str, Stack]:
        """Every tensor of the original, by its name without a prefix."""
        settings = self._components.denoiser_settings
        if self._class_name == "UNet2DConditionModel":
            names: Any = {name: name for name in self.shapes}
            renamed: Any = ldm.unet_layout(names, settings)
            return {new.removeprefix(DENOISER_PREFIX): Stack((old,)) for new, old in renamed.items()}
        hints = _HINTS.get(self._class_name)
        traced = _trace(partial(LAYOUTS[self._class_name].convert, config=settings), hints(settings)) if hints else {}
        traced = {new: stack for new, stack in traced.items() if stack.parts[0] in self.shapes}
        moved = {part for stack in traced.values() for part in stack.parts}
        return traced | {name: Stack((name,)) for name in self.shapes if name not in moved}

    @cached_property
    def layers(self) -> dict[str, Stack]:
        """The original's layers that have a `weight`, each as a stack of diffusers' layers."""
        return {
            name.removesuffix(".weight"): stack._replace(parts=tuple(p.removesuffix(".weight") for p in stack.parts))
            for name, stack in self.tensors.items()
            if name.endswith(".weight")
        }

    def shape_of(self, stack: Stack) -> tuple[int, ...]:
        return sum(self.shapes[part][0] for part in stack.parts), *self.shapes[stack.parts[0]][1:]

    @property
    def _class_name(self) -> str:
        return str(self._components.files.index[self._components.denoiser][1])


class _Probes(dict[str, Tensor]):
    """A checkpoint that has any tensor which is asked for. All its rows are numbered consecutively."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: list[str] = []
        self.update({name: self[name] for name in names})

    def __missing__(self, name: str) -> Tensor:
        self.names.append(name)
        return torch.arange(-_ROWS, 0, dtype=torch.int32, device="cpu") + len(self.names) * _ROWS

    def pop(self, name: str, *_: Any) -> Tensor:
        return super().pop(name) if name in self else self[name]


def _trace(convert: Callable[..., dict[str, Tensor]], hints: Iterable[str]) -> dict[str, Stack]:
    probes, stacks = _Probes(hints), dict[str, Stack]()
    for first, last, name in sorted((int(rows[0]), int(rows[-1]), name) for name, rows in convert(probes).items()):
        original = probes.names[first // _ROWS]
        stacks[original] = Stack((*stacks.get(original, Stack(())).parts, name), is_swapped=first > last)
    return stacks


def _names(pattern: str, *choices: Iterable[object]) -> list[str]:
    return [pattern.format(*values) for values in product(*choices)]


def _flux1_hints(settings: dict[str, Any]) -> list[str]:
    return [
        "guidance_in.in_layer.weight",
        *_names("double_blocks.{}.img_attn.qkv.weight", range(settings["num_layers"])),
        *_names("single_blocks.{}.linear1.weight", range(settings["num_single_layers"] or 1)),
    ]


def _sd3_hints(settings: dict[str, Any]) -> list[str]:
    return [
        *_names("joint_blocks.{}.x_block.attn.ln_q.weight", range(settings["num_layers"])),
        *_names("joint_blocks.{}.x_block.attn2.qkv.weight", settings["dual_attention_layers"]),
    ]


def _flux2_hints(settings: dict[str, Any]) -> list[str]:
    double, single, norms = range(settings["num_layers"]), range(settings["num_single_layers"]), ("query", "key")
    return [
        *_names("{}_in.weight", _STREAMS),
        *_names("{}_in.{}_layer.weight", ("time", "guidance"), ("in", "out")),
        *_names("double_stream_modulation_{}.lin.weight", _STREAMS),
        "single_stream_modulation.lin.weight",
        *_names("double_blocks.{}.{}_{}.weight", double, _STREAMS, ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")),
        *_names("double_blocks.{}.{}_attn.norm.{}_norm.scale", double, _STREAMS, norms),
        *_names("single_blocks.{}.linear{}.weight", single, (1, 2)),
        *_names("single_blocks.{}.norm.{}_norm.scale", single, norms),
        *_names("final_layer.{}.weight", ("linear", "adaLN_modulation.1")),
    ]


def _wan_hints(settings: dict[str, Any]) -> list[str]:
    blocks, attentions = _names("blocks.{}", range(settings["num_layers"])), ("self_attn", "cross_attn")
    layers = [
        *_names("{}.{}.{}", blocks, attentions, ("q", "k", "v", "o", "norm_q", "norm_k")),
        *_names("{}.{}", blocks, ("cross_attn.k_img", "cross_attn.v_img", "cross_attn.norm_k_img")),
        *_names("{}.{}", blocks, ("ffn.0", "ffn.2", "norm3")),
        *_names("{}_embedding.{}", ("time", "text"), (0, 2)),
        *_names("img_emb.proj.{}", (0, 1, 3, 4)),
        *("time_projection.1", "head.head"),
    ]
    return [*_names("{}.{}", layers, ("weight", "bias")), *_names("{}.modulation", [*blocks, "head"])]


def _z_image_hints(settings: dict[str, Any]) -> list[str]:
    refiners = _names("{}_refiner.{}", ("noise", "context"), range(settings["n_refiner_layers"]))
    blocks = refiners + _names("layers.{}", range(settings["n_layers"]))
    return [
        *_names("{}.attention.{}.weight", blocks, ("qkv", "out", "q_norm", "k_norm")),
        *_names("{}.{}", ("x_embedder", "final_layer.linear", "final_layer.adaLN_modulation.1"), ("weight", "bias")),
    ]


# The names that each transformer's converter looks for in a checkpoint; those that it asks for need no hint.
# A tensor that it does not give has the same name on both sides, as all have where there is no converter.
_HINTS: dict[str, Callable[[dict[str, Any]], Iterable[str]] | None] = {
    "FluxTransformer2DModel": _flux1_hints,
    "Flux2Transformer2DModel": _flux2_hints,
    "QwenImageTransformer2DModel": None,
    "SD3Transformer2DModel": _sd3_hints,
    "WanTransformer3DModel": _wan_hints,
    "ZImageTransformer2DModel": _z_image_hints,
}
