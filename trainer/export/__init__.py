"""Trained weights in the layouts that other programs load."""

from collections.abc import Collection

from trainer import activity
from trainer.config import Config
from trainer.errors import UsageError
from trainer.export.lora import export_lora
from trainer.export.pipeline import export_controlnet, export_pipeline
from trainer.export.single_file import export_single_file
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.storage import Location

__all__ = ["export"]


def export(
    config: Config, family: Family, trained: Trained, folder: Location, formats: Collection[str] = ()
) -> list[str]:
    """Write `formats`, or else those that the config asks for, and return the paths."""
    if config.method == "controlnet":
        if trained.strength != 1:
            raise UsageError("--strength cannot be exported for a ControlNet. Its pipeline takes a conditioning scale.")
        if others := set(formats) - {"controlnet"}:
            raise UsageError(f"This is a ControlNet, so there is no format `{min(others)}`, only controlnet.")
        with activity.phase("exporting"):
            return [str(location) for location in export_controlnet(config, family, trained, folder)]
    writers = {"lora": export_lora, "pipeline": export_pipeline, "single-file": export_single_file}
    wanted = {
        "lora": trained.lora,
        "pipeline": config.export.merged or not trained.lora,
        "single-file": config.export.single_file,
    }
    if unknown := set(formats) - set(writers):
        raise UsageError(f"There is no format `{min(unknown)}`, only {', '.join(writers)}.")
    if "lora" in formats and not trained.lora:
        raise UsageError("This is a full model, so there is no LoRA to export.")
    with activity.phase("exporting"):
        chosen = [write for name, write in writers.items() if (name in formats if formats else wanted[name])]
        return [str(location) for write in chosen for location in write(config, family, trained, folder)]
