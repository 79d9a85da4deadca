"""What training has changed about a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.base import Tensors
from trainer.families.lora import Lora


@dataclass(frozen=True)
class Trained:
    step: int | None = None
    lora: Lora = field(default_factory=dict)
    weights: Callable[[], Iterable[tuple[str, Tensor]]] = tuple
    """Reads those of a full fine-tune, by their names in the denoiser."""

    def replacements(self, base: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights():
            if name not in base or base[name].shape != tensor.shape:
                raise UsageError(f"The checkpoint's {name} does not fit the model at model.path.")
            yield name, tensor

    def whole_denoiser(self, family: Family) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time, with the LoRA merged in."""
        untouched = family.load(family.denoiser).state_dict()
        for name, tensor in self.replacements(untouched):
            del untouched[name]
            yield name, tensor
        for name, tensor in untouched.items():
            adapter = self.lora.get(name.removesuffix(".weight"))
            yield name, adapter.added_to(tensor) if adapter else tensor
