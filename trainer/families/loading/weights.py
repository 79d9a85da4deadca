"""One component's stored tensors, checked against its config from the headers alone."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.base.text import brief, count, name_some
from trainer.families.loading import scaled_fp8
from trainer.families.loading.architecture import Slot, is_spare, is_unread, slots_of
from trainer.families.loading.conversion import COPY, State, convert, plainly_named
from trainer.families.loading.headers import GGUF, Stored, read_tensors

log = logging.getLogger(__name__)

USE_THE_ORIGINAL = "Use the original in bf16, fp16 or fp8. To save memory, set train.quantise."
_STRAY_SHARE = 1e-4  # of a model's weights, which is less than any block of it
_NUMBERED_BLOCK = re.compile(r"\.\d+\.")
_PROJECTION = "text_projection.weight"


class Origin(NamedTuple):
    key: str
    """The config key that names the files."""
    path: str
    component: str
    is_folder: bool
    """Whether it is in diffusers' layout, and has its own config."""

    def __str__(self) -> str:
        return f"{self.key}: the {self.component} in {self.path}"


class Weights:
    def __init__(
        self,
        origin: Origin,
        tensors: dict[str, Stored],
        model_class: Any,
        config: dict[str, Any],
        *,
        sees: bool = False,
    ) -> None:
        """`sees` is whether the pipeline shows images to this text encoder, which then needs its vision tower."""
        self._sees = sees
        self.origin, self.tensors, self.model_class, self.config = origin, tensors, model_class, config
        self.is_quantised = any(scaled_fp8.is_scale(name) or t.dtype == GGUF for name, t in tensors.items())
        self.needs_unpacking = self.is_quantised or not origin.is_folder
        self._class_name: str = model_class.__name__
        self._is_checked = False

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that most of the weights have, or bf16 for quantised ones."""
        weights: Counter[str] = Counter()
        for stored in self.tensors.values():
            weights[stored.dtype] += stored.numel
        commonest = weights.most_common(1)[0][0]
        return {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16}.get(commonest, torch.bfloat16)

    @property
    def unpacked_bytes(self) -> int:
        return self._numel * self.dtype.itemsize

    def check(self) -> None:
        """Refuse weights that are not the config's model, and say once what is left out, widened or filled in."""
        if self._is_checked:
            return
        if missing := [name for name in self._absent if not self._can_fill(name)]:
            raise self._misfit(f"it lacks {count(len(missing), 'tensor')}: {name_some(missing, 3)}")
        for name, slot in self._slots.items():
            if name in self._found and (shape := tuple(self._found[name].shape)) != slot.shape:
                raise self._misfit(f"its {name} is {list(shape)}, not {list(slot.shape)}")
        extra = [name for name in self._found if name not in self._slots]
        if unknown := [name for name in extra if not is_spare(name, self._class_name)]:
            self._judge_unknown(unknown)
        self._refuse_missing_scales()
        if spare := [name for name in extra if name not in unknown]:
            log.info("%s has tensors that the model never reads: %s", self.origin, name_some(spare, 3))
        if self._absent:
            log.info("%s lacks tensors that it works without: %s", self.origin, name_some(self._absent, 3))
        self._report_quantisation()
        self._is_checked = True

    def shards(self, shard_bytes: float) -> Iterator[State]:
        """The model's state dict in `dtype`, in parts of about this size."""
        weights, scales = self._weights_and_scales
        factors = dict(read_tensors(list(scales.values()), self.origin.key))
        names = {stored: name for name, stored in weights.items()}
        shard: State = {}
        size = 0
        for stored, tensor in read_tensors(list(names), self.origin.key):
            if size >= shard_bytes:
                yield self._renamed(shard)
                shard, size = {}, 0
            if scale := scales.get(name := names[stored]):
                tensor = scaled_fp8.widened(tensor, factors[scale])
            shard[name] = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
            size += shard[name].nbytes
            activity.current().advance(0)
        yield self._renamed(shard) | self._fillers()

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        try:
            return slots_of(self.model_class, self.config)
        except Exception as error:  # the libraries raise every kind of error on a damaged config
            raise UsageError(f"{self.origin} has a config that is no {self._class_name}'s: {brief(error)}") from None

    @property
    def _numel(self) -> int:
        return sum(math.prod(slot.shape) for slot in self._slots.values())

    @cached_property
    def _weights_and_scales(self) -> tuple[dict[str, Stored], dict[str, Stored]]:
        try:
            return scaled_fp8.split_scales(self.tensors)
        except ValueError as error:
            raise UsageError(
                f"{self.origin} is quantised in a way that cannot be read ({error}). {USE_THE_ORIGINAL}"
            ) from None

    @cached_property
    def _placeholders(self) -> State:
        return {name: torch.empty(stored.shape, device="meta") for name, stored in self._weights_and_scales[0].items()}

    @cached_property
    def _found(self) -> State:
        """The tensors on the meta device, by their plain names."""
        if self.origin.is_folder:
            return plainly_named(self._placeholders.items())
        try:
            return convert(self._placeholders, self._class_name, self.config)
        except KeyError as error:
            raise self._misfit(f"it lacks {error.args[0]}, or has more than the model") from None
        except (AttributeError, IndexError, RuntimeError, ValueError) as error:
            raise self._misfit(brief(error)) from None

    @cached_property
    def _absent(self) -> list[str]:
        absent = (name for name, slot in self._slots.items() if self._found.keys().isdisjoint(slot.tied))
        return [name for name in absent if name == self._slots[name].tied[0]]

    def _renamed(self, shard: State) -> State:
        converted = convert(self._placeholders | shard, self._class_name, self.config)
        stored = {name: tensor for name, tensor in converted.items() if not tensor.is_meta}
        state = {self._slots[name].name: tensor for name, tensor in stored.items() if name in self._slots}
        if self._class_name == "T5EncoderModel":  # it does nothing, but released cache keys hash it
            state |= {self.tensors[name].name: shard[name] for name in shard.keys() & {"logit_scale"}}
        return state

    def _can_fill(self, name: str) -> bool:
        # SD3 takes its first CLIP's pooled output as it is, so files of that encoder have no projection.
        is_identity = name == _PROJECTION and self.origin.component == "text_encoder" and not self.origin.is_folder
        is_needed = self._sees and name.startswith("visual.")
        return is_identity or (self.needs_unpacking and is_unread(name, self._class_name) and not is_needed)

    def _fillers(self) -> State:
        return {
            slot.name: (torch.eye if name == _PROJECTION else torch.zeros)(*slot.shape, dtype=self.dtype)
            for name, slot in self._slots.items()
            if name in self._absent
        }

    def _judge_unknown(self, names: list[str]) -> None:
        """A stray marker or a second copy is no loss. Beside fp8 weights, it may be a scale."""
        lost = [name for name in names if not name.endswith(COPY)]
        weights = sum(self._found[name].numel() for name in lost)
        listed = f"{count(len(names), 'tensor')} that the model has no place for: {name_some(names, 3)}"
        has_fp8 = any(map(scaled_fp8.is_fp8, self.tensors.values()))
        # Even a small norm changes its block's output. In a folder, the model's own config says that there is none.
        changes_a_block = not self.origin.is_folder and any(_NUMBERED_BLOCK.search(name) for name in lost)
        if weights > _STRAY_SHARE * self._numel or has_fp8 or changes_a_block:
            raise self._misfit(f"it has {listed}")
        log.warning("%s has %s. They are left out.", self.origin, listed)

    def _refuse_missing_scales(self) -> None:
        """Taken as it is, a weight that has lost its scale would be hundreds of times too large."""
        weights, scales = self._weights_and_scales
        matrices = [name for name, stored in weights.items() if scaled_fp8.is_fp8(stored) and len(stored.shape) > 1]
        unscaled = [name for name in matrices if name not in scales]
        has_scales_or_markers = len(weights) < len(self.tensors)
        if unscaled and has_scales_or_markers:
            raise UsageError(
                f"{self.origin} is scaled fp8, but has no scale for {name_some(unscaled, 3)}. "
                "Use another file of this model, such as the original."
            )

    def _report_quantisation(self) -> None:
        _, scales = self._weights_and_scales
        if self.is_quantised:
            log.info(
                "%s is %s, and is widened to %s",
                self.origin,
                "scaled fp8" if scales else GGUF,
                str(self.dtype).removeprefix("torch."),
            )

    def _misfit(self, reason: str) -> UsageError:
        if self.origin.is_folder:
            return UsageError(f"{self.origin} does not match its config.json: {reason}. Download or copy it again.")
        remedy = "If it is a variant, set model.base to its own pipeline." if self.origin.key == "model.path" else ""
        return UsageError(
            f"{self.origin} is not a {self._class_name} like the base model's: {reason}. {remedy}".strip()
        )
