"""What an exported file says about itself, mostly in Stability AI's ModelSpec."""

from pathlib import Path

from trainer.config import Config
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, local_path, without_secrets

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}


def describe_export(config: Config, family: Family, trained: Trained, *, is_lora: bool) -> dict[str, str]:
    resolution = config.data.resolution
    values = {
        "format": "pt",
        "base_model": base_model_of(config),
        "steps": trained.step,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": family.architecture
        + "/lora" * is_lora
        + "/controlnet" * (config.method == "controlnet"),
        "modelspec.implementation": "diffusers",
        "modelspec.title": title_of(config),
        "modelspec.resolution": resolution and f"{resolution}x{resolution}",
        "modelspec.prediction_type": _PREDICTIONS.get(family.objective(config.timesteps).name),
        "modelspec.trigger_phrase": ", ".join(trigger_words_of(config)),
    }
    return {key: str(value) for key, value in values.items() if value}


def title_of(config: Config) -> str:
    return config.export.title or Path(without_secrets(config.output_dir)).name or "Untitled"


def trigger_words_of(config: Config) -> list[str]:
    return config.export.trigger_words or list(filter(None, [config.captions.trigger]))


def base_model_of(config: Config) -> str:
    return public_name(config.model.path)


def public_name(path: str) -> str:
    """A model's name. Files get shared, so a local model is named without its folders."""
    model = LocalLocation(local_path(path))
    return model.path.resolve().name if model.exists() else without_secrets(path)
