"""Adapters as plain tensors (LoRA, DoRA, LoKr and LoHa), and the names that file formats give those tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DOWN, UP, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
_HADAMARD_ENDINGS = (".hada_w1_b", ".hada_w1_a", ".hada_w2_b", ".hada_w2_a")
_KOHYA_ENDINGS = {DOWN: ".lora_down.weight", UP: ".lora_up.weight"}


class Adapter(NamedTuple):
    """Adds `up @ down` to a layer's weight.

    Alpha is multiplied into `up`. Loaders disagree on where a file keeps it, and all take it to equal the rank when
    they miss it, which is then right.
    """

    down: Tensor
    up: Tensor

    @property
    def rank(self) -> int:
        return len(self.down)

    def fits(self, shape: torch.Size) -> bool:
        return shape == (len(self.up), *self.down.shape[1:])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The adapter's tensors, by the suffix that follows the layer's name in peft's files."""
        return {DOWN: self.down, UP: self.up}

    def scaled(self, strength: float) -> "Adapter":
        return self._replace(up=self.up.float() * strength)

    def times(self, columns: Tensor) -> Tensor:
        return self.up.flatten(1).float() @ (self.down.flatten(1).float() @ columns)

    def added_to(self, weight: Tensor) -> Tensor:
        return weight.float() + (self.up.flatten(1).float() @ self.down.flatten(1).float()).view(weight.shape)


class Dora(NamedTuple):
    """Adds a LoRA, and then rescales each row of the weight to a trained norm (Liu et al. 2024, eq. 5)."""

    direction: Adapter
    magnitude: Tensor

    def fits(self, shape: torch.Size) -> bool:
        return self.direction.fits(shape)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.direction.tensors | {MAGNITUDE: self.magnitude}

    def added_to(self, weight: Tensor) -> Tensor:
        return self.direction.added_to(weight) * self._stretch(weight)

    def scaled(self, strength: float, weight: Tensor) -> "Dora":
        """The DoRA that changes this weight `strength` times as much. Scaling only the direction would not."""
        stretch = self._stretch(weight)
        partly = 1 + strength * (stretch - 1)
        direction = self.direction._replace(up=self.direction.up.float() * strength * stretch / partly)
        return Dora(direction, (partly * row_lengths(direction.added_to(weight))).view_as(self.magnitude))

    def comfy_scale(self, weight: Tensor) -> Tensor:
        """ComfyUI's `dora_scale`. It divides by the row norms before the LoRA is added, and peft by those after."""
        return self._stretch(weight) * row_lengths(weight)

    def _stretch(self, weight: Tensor) -> Tensor:
        lengths = row_lengths(self.direction.added_to(weight))
        return self.magnitude.float().view_as(lengths) / lengths


class Kronecker(NamedTuple):
    """LoKr: adds `kron(first, second)` to a layer's weight (Yeh et al. 2024, sec. 3.2). Alpha is in `first`."""

    first: Tensor
    second: tuple[Tensor, ...]
    """The second factor: a full matrix, or two low-rank ones."""

    def fits(self, shape: torch.Size) -> bool:
        rows, columns = self.first.shape
        return (shape[0], shape[1:].numel()) == (rows * len(self.second[0]), columns * self.second[-1][0].numel())

    @property
    def tensors(self) -> dict[str, Tensor]:
        endings = (".lokr_w2",) if len(self.second) == 1 else (".lokr_w2_a", ".lokr_w2_b")
        return {".lokr_w1": self.first, **dict(zip(endings, self.second, strict=True))}

    def scaled(self, strength: float) -> "Kronecker":
        return self._replace(first=self.first.float() * strength)

    def added_to(self, weight: Tensor) -> Tensor:
        left, *right = (matrix.flatten(1).float() for matrix in self.second)
        second = (left @ right[0] if right else left).contiguous()
        return weight.float() + torch.kron(self.first.float(), second).view(weight.shape)


class Hadamard(NamedTuple):
    """LoHa: adds the elementwise product of two low-rank matrices (Yeh et al. 2024, sec. 3.1). Alpha is in `first`."""

    first: Adapter
    second: Adapter

    def fits(self, shape: torch.Size) -> bool:
        return self.first.fits(torch.Size([shape[0], shape[1:].numel()]))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(_HADAMARD_ENDINGS, (*self.first, *self.second), strict=True))

    def scaled(self, strength: float) -> "Hadamard":
        return self._replace(first=self.first.scaled(strength))

    def added_to(self, weight: Tensor) -> Tensor:
        return self.as_lora(weight.shape).added_to(weight)

    def as_lora(self, shape: torch.Size) -> Adapter:
        """The same update of a weight of that shape, exactly, as a LoRA of the rank squared."""
        down = self.first.down.float()[:, None] * self.second.down.float()
        up = self.first.up.float()[:, :, None] * self.second.up.float()[:, None]
        return Adapter(down.view(-1, *shape[1:]), up.view(len(up), -1, *[1] * (len(shape) - 2)))


AnyAdapter = Adapter | Dora | Kronecker | Hadamard
Lora = Mapping[str, AnyAdapter]
"""Adapters by their layer's name in diffusers. A text encoder's layers begin with the name of that component."""


def adapter_from(tensors: Mapping[str, Tensor], layer: str, scale: float = 1) -> AnyAdapter:
    """One layer's adapter, from tensors that have peft's names."""
    if (first := tensors.get(f"{layer}.lokr_w1")) is not None:
        names = (f"{layer}.lokr_w2{part}" for part in ("", "_a", "_b"))
        return Kronecker(first * scale, tuple(tensors[name] for name in names if name in tensors))
    if layer + _HADAMARD_ENDINGS[0] in tensors:
        down, up, *second = (tensors[layer + ending] for ending in _HADAMARD_ENDINGS)
        return Hadamard(Adapter(down, up * scale), Adapter(*second))
    plain = Adapter(tensors[layer + DOWN], tensors[layer + UP] * scale)
    return Dora(plain, tensors[layer + MAGNITUDE]) if layer + MAGNITUDE in tensors else plain


def stored_name(parameter: str, adapter: str) -> str:
    """A parameter's name as peft saves it: without the adapter's name."""
    return re.sub(rf"\.{adapter}(?=\.|$)", "", parameter).replace(f"{MAGNITUDE}.weight", MAGNITUDE)


def row_lengths(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight.float(), dim=tuple(range(1, weight.ndim)), keepdim=True)


def is_text_layer(layer: str) -> bool:
    return layer.startswith("text_encoder")


def flat_layout(lora: Lora) -> dict[str, Tensor]:
    """All the adapters' tensors, under the names that `adapter_from` reads."""
    return {layer + ending: tensor for layer in lora for ending, tensor in lora[layer].tensors.items()}


def peft_layout(lora: Lora, prefix: str) -> dict[str, Tensor]:
    """The tensors of a peft file. `prefix` goes before the denoiser's layers."""
    tensors = flat_layout({peft_name(layer, prefix): adapter for layer, adapter in lora.items()})
    # transformers ignores a magnitude that is named as peft saves it.
    return {name + ".weight" * (is_text_layer(name) and name.endswith(MAGNITUDE)): t for name, t in tensors.items()}


def peft_name(layer: str, prefix: str) -> str:
    if not is_text_layer(layer):
        return prefix + layer
    component, _, rest = layer.partition(".")  # transformers has dropped `text_model`, and other programs need it
    return f"{component}.text_model.{rest.removeprefix('text_model.')}"


def kohya_layout(lora: Lora) -> dict[str, Tensor]:
    # Among unequal alphas, diffusers gives every attention layer the commonest. Without any, all loaders are right.
    ranks = {len(adapter.tensors.get(DOWN, ())) for adapter in lora.values()}
    has_two_encoders = any(layer.startswith("text_encoder_2.") for layer in lora)
    tensors: dict[str, Tensor] = {}
    for layer, adapter in lora.items():
        name = kohya_name(layer).replace("lora_te_", "lora_te1_") if has_two_encoders else kohya_name(layer)
        tensors |= {name + _KOHYA_ENDINGS.get(ending, ending): tensor for ending, tensor in adapter.tensors.items()}
        if len(ranks) == 1 and DOWN in adapter.tensors:
            tensors[f"{name}.alpha"] = torch.tensor(float(*ranks))
    return tensors


def kohya_name(layer: str) -> str:
    component, _, rest = peft_name(layer, "unet.").partition(".")
    return f"lora_{component.replace('text_encoder', 'te').replace('_', '')}_{rest.replace('.', '_')}"


def fuse(parts: Sequence[Adapter | None]) -> Adapter:
    """The adapter of a layer that stacks equally large ones, such as q, k and v. Exact, as the ranks add up."""
    present = [part for part in parts if part]
    ups = [part.up if part else present[0].up[:, :0] for part in parts]
    return Adapter(torch.cat([part.down for part in present]), torch.block_diag(*ups))
