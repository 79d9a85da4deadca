"""What an exported file says about itself, mostly in Stability AI's ModelSpec."""

from pathlib import Path

from trainer.checkpoint.snapshots import public_name
from trainer.config import Config
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.storage import without_secrets

_OF_THE_RUN = ("steps", "modelspec.title", "modelspec.resolution", "modelspec.trigger_phrase")
_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}


def describe_export(config: Config, family: Family, trained: Trained, *, is_lora: bool) -> dict[str, str]:
    """It describes the run that trained the weights. The config describes only the base model and others' LoRAs."""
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
        "modelspec.prediction_type": _PREDICTIONS.get(family.noise_process(config.timesteps).prediction_type),
        "modelspec.trigger_phrase": ", ".join(trigger_words_of(then)),
    }
    values |= {key: trained.metadata.get(key) for key in _OF_THE_RUN if trained.metadata}
    if is_lora and trained.metadata:
        values["base_model"] = trained.metadata["base_model"]
    if (strength := trained.strength * float(trained.metadata.get("strength", 1))) != 1:
        values["strength"] = f"{strength:g}"
    return {key: str(value) for key, value in values.items() if value}


def title_of(config: Config) -> str:
    return config.export.title or Path(without_secrets(config.output_dir)).name or "Untitled"


def trigger_words_of(config: Config) -> list[str]:
    return config.export.trigger_words or list(filter(None, [config.captions.trigger]))


def base_model_of(config: Config) -> str:
    return public_name(config.model.path)
