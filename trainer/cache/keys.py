"""An entry's key is a hash of all that determines it, and of nothing else."""

from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from trainer.base.digests import digest_values
from trainer.cache.index import ModelIndex
from trainer.config.schema import CacheConfig
from trainer.data.images import PIXELS_VERSION
from trainer.families import Family
from trainer.families.inputs import Field, Input, Precisions
from trainer.families.loading.fingerprints import digest_config, fingerprint, known_fingerprints


class InputRecipe(BaseModel):
    """How one input's entries are made. It gives their keys without the model's files."""

    name: str
    family: str
    fields: tuple[Field, ...]
    fingerprint: str
    """A hash of the encoders' files, the settings and the input's version."""
    version: int = 1
    settings: dict[str, Any] = {}
    configs: dict[str, str] = {}
    """Hashes of the encoders' configs that set the grid, to compare where their weights are absent."""
    precisions: Precisions

    @classmethod
    def of(cls, kind: Input, family: Family, cache: CacheConfig, index: ModelIndex) -> Self:
        return cls(
            name=kind.name,
            family=family.name,
            fields=kind.fields,
            fingerprint=fingerprint_input(kind, kind.version, family, index),
            version=kind.version,
            settings=kind.settings,
            configs={
                name: digest_config(family.files.config(name))
                for name in kind.encoders
                if not reads_caption(kind) and family.files.has_config(name)
            },
            precisions=kind.precisions(cache),
        )

    def key(self, *content: object) -> str:
        """An entry's key. `content` identifies the values of the input's fields, in their order."""
        return digest_values(self.name, self._encoding, *content)

    @cached_property
    def _encoding(self) -> str:
        return digest_values(self.family, self.fingerprint, *self.precisions, *[PIXELS_VERSION] * reads_pixels(self))


def reads_pixels(kind: Input | InputRecipe) -> bool:
    """Whether the input has an entry for each of a sample's views."""
    return kind.fields != ("caption",)


def reads_caption(kind: Input | InputRecipe) -> bool:
    """Whether the input has an entry for each of a sample's captions, and a last one for the dropped caption."""
    return "caption" in kind.fields


def reads_each_reference(kind: Input | InputRecipe) -> bool:
    """Whether the input has an entry for each of a sample's references, so that samples can share one."""
    return kind.fields == ("reference",)


def fingerprint_input(kind: Input, version: int, family: Family, index: ModelIndex) -> str:
    return _with_settings(fingerprint(family.files, kind.encoders, index.digest_of), kind, version)


def has_input_fingerprint(kind: Input, made: InputRecipe, family: Family, index: ModelIndex) -> bool:
    """Whether a cache's input was made by this model's encoders, with this config's settings."""
    known = known_fingerprints(family.files, kind.encoders, index.digest_of)
    return any(_with_settings(weights, kind, made.version) == made.fingerprint for weights in known)


def _with_settings(weights: str, kind: Input, version: int) -> str:
    return digest_values(weights, kind.settings, version) if kind.settings or version > 1 else weights
