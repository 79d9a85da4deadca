"""Trained weights in the layouts that other programs load."""

from collections.abc import Iterable

from torch import Tensor

from trainer import activity
from trainer.config import Config
from trainer.export.lora import export_lora
from trainer.export.pipeline import export_pipeline
from trainer.families import Family
from trainer.storage import Location

__all__ = ["export"]


def export(config: Config, family: Family, weights: Iterable[tuple[str, Tensor]], folder: Location) -> list[str]:
    """Write a checkpoint's `weights` in every layout that suits the method, and return the paths."""
    with activity.phase("exporting"):
        write = export_lora if config.method == "lora" else export_pipeline
        return [str(location) for location in write(config, family, dict(weights), folder)]
