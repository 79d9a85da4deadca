"""Everything that differs between model families."""

from trainer.config.schema import ModelConfig
from trainer.errors import UsageError
from trainer.families.base import Family
from trainer.families.files import ModelFiles
from trainer.families.sdxl import SDXL

__all__ = ["FAMILIES", "Family", "open_family"]

FAMILIES: tuple[type[Family], ...] = (SDXL,)


def open_family(config: ModelConfig) -> Family:
    """Detect the family. Loads no weights."""
    files = ModelFiles(config)
    pipeline_class = files.index.get("_class_name")
    for family in FAMILIES:
        if family.pipeline_class == pipeline_class:
            return family(files, config)
    supported = ", ".join(f"{family.name} ({family.pipeline_class})" for family in FAMILIES)
    raise UsageError(f"model.path: {config.path} is a {pipeline_class}. The supported families are {supported}.")
