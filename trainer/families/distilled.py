"""Models that were distilled to sample in a few steps: how they are recognised, and how they are sampled."""

import re
from typing import NamedTuple

from trainer.config.schema import ModelConfig
from trainer.storage import without_secrets

_DISTILLED = re.compile(r"\b(turbo|lightning|schnell|lcm|dmd|distill(ed)?|hyper (sd|sdxl|flux))\b")
_UNDONE = re.compile(r"\b(de|un|non) ?(turbo|distill)")
_CAMEL_CASE_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class FewSteps(NamedTuple):
    """How a family's distilled models are sampled."""

    steps: int
    guidance: float | None
    """The scale that turns classifier-free guidance off, or None where the pipeline's default is right."""
    timestep_spacing: str | None = None
    training_adapter: str | None = None
    """A published training adapter for these models, which the warning about them suggests."""

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.guidance is None else f"{self.steps} steps without guidance"


def sign_of_distillation(config: ModelConfig, in_configs: str | None) -> str | None:
    """Why the model counts as distilled, or None if it does not. `in_configs` is what the model's own configs show.

    `model.distilled` decides first, then a name such as "De-Turbo", then the configs, then a name such as "Lightning".
    """
    if config.distilled != "auto":
        return "model.distilled is true" if config.distilled else None
    words = f"{_words_in_name(config.path)} {_words_in_name(config.base or '')}"
    if _UNDONE.search(words):
        return None
    if in_configs:
        return in_configs
    word = _DISTILLED.search(words)
    return f"the name of model.path or model.base has `{word[0]}` in it" if word else None


def _words_in_name(path: str) -> str:
    """The words of a path's last part: `models/dreamXL_Turbo.safetensors` gives "dream xl turbo safetensors"."""
    name = without_secrets(path).rstrip("/").rpartition("/")[2]
    return " ".join(_CAMEL_CASE_WORD.findall(name)).lower()
