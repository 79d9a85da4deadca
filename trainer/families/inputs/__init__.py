"""A sample is a mapping of named inputs. Each says what it is made from, and how."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainer.config.schema import CacheConfig, Precision
from trainer.data.buckets import View
from trainer.data.references import ReferenceView, cropped_size, is_aligned
from trainer.families.loading.components import Components

Field = Literal["image", "first frame", "mask", "caption", "reference", "references"]
"""A part of a source's sample. All but the caption reach an encoder as PIL images, cropped to the sample's view.

For a video model each is a list of frames, and `first frame` is the clip's first, held for its whole length.

An input that reads `reference` has an entry for each of a sample's references. One that reads `references`, as its last
field, sees them all at once.
"""
Sizes = Mapping[str, tuple[int, ...]]
"""The size in pixels of a sample's fields, such as `{"image": (height, width), "reference_1": (height, width)}`.

A clip also has `{"frames": (length,)}`. Equal sizes make a bucket.
"""

Tensors = dict[str, Tensor]
Rows = dict[str, Any]
"""One input of a batch: tensors of shape (batch, ...), or lists of tensors where the samples' lengths differ."""
Inputs = dict[str, Rows]
"""A batch's inputs by name."""

Value = TypeVar("Value")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precisions(NamedTuple):
    encoder: Precision
    stored: Precision


class Input(ABC):
    """The cache key of an entry follows from `name`, `version`, `encoders`, `settings` and the fields' content."""

    name: ClassVar[str]
    fields: ClassVar[tuple[Field, ...]]
    """The source fields that it reads. Messages call the input by the first."""
    encoder_name: ClassVar[str] = "encoders"
    """What messages call its encoders."""
    keeps_fp32: ClassVar[bool] = False
    """Whether batches hold it in fp32 instead of the run's precision."""

    def __init__(self, components: Components) -> None:
        self._components = components

    @property
    def version(self) -> int:
        """Raise it when `encode` would give other tensors. Only a run that has begun keeps an earlier version."""
        return 1

    @property
    def encoders(self) -> list[str]:
        """The names of the pipeline's components that determine this input."""
        return []

    @property
    def settings(self) -> dict[str, Any]:
        """The config options that can change this input's entries."""
        return {}

    def key_suffix(self, cache: CacheConfig, sizes: Sizes) -> list[object]:
        """The options that change only some entries, so that the others keep their keys."""
        return []

    def precisions(self, cache: CacheConfig) -> Precisions:
        return Precisions(cache.vae_dtype, "fp32" if cache.dtype == "auto" else cache.dtype)

    @abstractmethod
    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """The shape of each of a sample's tensors, from the model's configs alone. The longest, if lengths vary."""

    def mean_padding(self, captions: Sequence[str]) -> float:
        """How many values fewer than `shapes` these captions' entries have on average."""
        return 0

    def fit(self, height: int, width: int) -> ReferenceView:
        """How the stock pipeline sizes a reference for this input. Raises ValueError for one that it refuses."""
        raise NotImplementedError

    def view_of(self, height: int, width: int, target: View) -> ReferenceView:
        """How this input sees a reference of that size. One of its target's shape gets its target's crop."""
        if not is_aligned(height, width, target):
            return self.fit(height, width)._replace(flipped=target.flipped)
        fitted = self.fit(*cropped_size(height, width, target))
        return ReferenceView.aligned(fitted.height, fitted.width, target)

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        """The encoder that `encode` takes. `tile` is `cache.vae_tile`."""
        return None

    @abstractmethod
    def encode(self, *args: Any, **kwargs: Any) -> Rows:
        """Takes the encoder and a list for each field, all of one bucket. A dropped caption is None, and is alone."""

    def is_truncated(self, encoder: Any, caption: str) -> bool:
        return False

    def default(self, latent: Tensor) -> Tensors:
        """The entry of a sample that lacks the fields, given that sample's latent."""
        raise NotImplementedError

    def collate(self, entries: Sequence[Tensors]) -> Rows:
        return {name: torch.stack([entry[name] for entry in entries]) for name in entries[0]}


def total_pixels(sizes: Sizes) -> int:
    return math.prod(sizes["image"]) * frames_of(sizes) + sum(map(math.prod, reference_sizes(sizes)))


def frames_of(sizes: Sizes) -> int:
    return sizes.get("frames", (1,))[0]


def sizes_of_view(view: View) -> dict[str, tuple[int, ...]]:
    return {"image": (view.height, view.width), **({"frames": (view.clip.frames,)} if view.clip else {})}


def reference_sizes(sizes: Sizes) -> list[tuple[int, ...]]:
    return [size for field, size in sizes.items() if field.startswith("reference_")]


def sizes_of_references(sizes: Iterable[tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {f"reference_{number}": size for number, size in enumerate(sizes, 1)}


def numbered(entries: Iterable[Mapping[str, Value]]) -> dict[str, Value]:
    """The entries of a sample's references as one, with names such as `mean_1` and `mean_2`."""
    return {f"{name}_{number}": value for number, entry in enumerate(entries, 1) for name, value in entry.items()}


def map_tensors(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to every tensor in nested dicts and lists."""
    if isinstance(tree, dict):
        return {name: map_tensors(value, change) for name, value in tree.items()}
    return [map_tensors(value, change) for value in tree] if isinstance(tree, list) else change(tree)
