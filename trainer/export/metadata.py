"""What an exported file says about itself, mostly in Stability AI's ModelSpec."""

import logging
from dataclasses import replace
from pathlib import Path

from trainer.config import Config
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, is_url, local_path, without_secrets

log = logging.getLogger(__name__)

_OF_THE_RUN = ("steps", "modelspec.title", "modelspec.resolution", "modelspec.trigger_phrase")
_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}


def describe_export(config: Config, family: Family, trained: Trained, *, is_lora: bool) -> dict[str, str]:
    """It describes the run that trained the weights. Only a bare LoRA file is described by the command's config."""
    then = trained.config or config
    resolution = then.data.resolution
    values = {
        "format": "pt",
        "base_model": base_model_of(then if is_lora else config),
        "steps": trained.step,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": family.architecture
        + "/lora" * is_lora
        + "/controlnet" * (config.method == "controlnet"),
        "modelspec.implementation": "diffusers",
        "modelspec.title": title_of(then),
        "modelspec.resolution": resolution and f"{resolution}x{resolution}",
        "modelspec.prediction_type": _PREDICTIONS.get(family.objective(config.timesteps).name),
        "modelspec.trigger_phrase": ", ".join(trigger_words_of(then)),
    }
    values |= {key: trained.metadata.get(key) for key in _OF_THE_RUN if trained.metadata}
    if (strength := trained.strength * float(trained.metadata.get("strength", 1))) != 1:
        values["strength"] = f"{strength:g}"
    return {key: str(value) for key, value in values.items() if value}


def renamed(trained: Trained, config: Config, *, is_own: bool) -> Trained:
    """The title and trigger words that a config spells out rename its own run's weights, and never another run's."""
    if not (names := config.export.model_dump(include={"title", "trigger_words"}, exclude_defaults=True)):
        return trained
    if not is_own:
        if trained.config or trained.metadata:
            log.warning("The export has the title and trigger words of its own run, and not this config's.")
        return trained
    if then := trained.config:
        return replace(trained, config=then.model_copy(update={"export": then.export.model_copy(update=names)}))
    given = {"modelspec.title": config.export.title, "modelspec.trigger_phrase": ", ".join(config.export.trigger_words)}
    return replace(trained, metadata={**trained.metadata, **{key: value for key, value in given.items() if value}})


def title_of(config: Config) -> str:
    return config.export.title or Path(without_secrets(config.output_dir)).name or "Untitled"


def trigger_words_of(config: Config) -> list[str]:
    return config.export.trigger_words or list(filter(None, [config.captions.trigger]))


def base_model_of(config: Config) -> str:
    return public_name(config.model.path)


def public_name(path: str) -> str:
    """A model's name. Files get shared, so a local model is named without its folders."""
    model = LocalLocation(local_path(path))
    is_local = model.exists() or (not is_url(path) and path.startswith(("/", "~", ".")))
    return model.path.resolve().name if is_local else without_secrets(path)
