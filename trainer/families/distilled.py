"""Models that were distilled to sample in a few steps: how they are recognised, and how they are sampled."""

import re
from typing import Any, NamedTuple

from trainer.config.schema import ModelConfig
from trainer.storage import without_secrets

_DISTILLED = re.compile(r"\b(turbo|lightning|schnell|lcm|dmd|distill(ed)?|hyper (sd|sdxl|flux))\b")
_UNDONE = re.compile(r"\b(de|un|non) ?(turbo|distill)")


class FewSteps(NamedTuple):
    """How a family's distilled models are sampled."""

    steps: int
    guidance: float | None
    """The scale that turns classifier-free guidance off, or None where the pipeline's default is right."""
    timestep_spacing: str | None = None
    training_adapter: str | None = None
    """A published training adapter for them."""

    def __str__(self) -> str:
        return f"{self.steps} steps" + ("" if self.guidance is None else " without guidance")


def sign_of_distillation(config: ModelConfig, in_configs: str | None) -> str | None:
    """Why the model counts as distilled, or None if it does not. `in_configs` is what its own configs show."""
    if config.distilled != "auto":
        return "model.distilled is true" if config.distilled else None
    name = " ".join(without_secrets(path).rstrip("/").rpartition("/")[2] for path in (config.path, config.base or ""))
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if _UNDONE.search(words):
        return None
    return in_configs or (
        f"the name of model.path or model.base has `{word[0]}` in it" if (word := _DISTILLED.search(words)) else None
    )


def distillation_in_scheduler(scheduler: dict[str, Any]) -> str | None:
    """What shows distillation in SD's or SDXL's scheduler. Models that predict v have trailing timesteps anyway."""
    if (name := scheduler["_class_name"]) in ("LCMScheduler", "TCDScheduler"):
        return f"its scheduler is {name}"
    settings = name, scheduler.get("timestep_spacing"), scheduler.get("prediction_type", "epsilon")
    is_turbo = settings == ("EulerAncestralDiscreteScheduler", "trailing", "epsilon")
    return "its scheduler is SDXL-Turbo's" if is_turbo else None
