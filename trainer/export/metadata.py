"""What an exported file says about itself, mostly in Stability AI's ModelSpec."""

from pathlib import Path

from trainer.config import Config
from trainer.export.trained import Trained
from trainer.families import Family
from trainer.storage import without_secrets

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}


def describe_export(config: Config, family: Family, trained: Trained, *, is_lora: bool) -> dict[str, str]:
    resolution, base = config.data.resolution, Path(config.model.path).expanduser()
    values = {
        "format": "pt",
        # Files get shared, so a local model is named without its folders.
        "base_model": base.resolve().name if base.exists() else config.model.path,
        "steps": trained.step,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": family.architecture + "/lora" * is_lora,
        "modelspec.implementation": "diffusers",
        "modelspec.title": config.export.title or Path(without_secrets(config.output_dir)).name or family.name,
        "modelspec.resolution": resolution and f"{resolution}x{resolution}",
        "modelspec.prediction_type": _PREDICTIONS.get(family.objective(config.timesteps).name),
        "modelspec.trigger_phrase": ", ".join(config.export.trigger_words) or config.captions.trigger,
    }
    return {key: str(value) for key, value in values.items() if value}
