"""Trained weights in the layouts that other programs load.

An export is first written whole into a temporary folder, as an `ExportDraft`. `exporting` then moves it into place.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.config import Config
from trainer.export.metadata import describe_export
from trainer.export.pipeline import PIPELINE, check_pipeline, export_controlnet, export_pipeline
from trainer.export.single_file import SINGLE_FILE, check_single_file, export_single_file
from trainer.families import Family
from trainer.families.models.controlnets import CONTROLNET
from trainer.methods import Trained, create_method, method_of_weights
from trainer.methods.lora.export import export_lora
from trainer.methods.lora.files import COMFY_FILE, DIFFUSERS_FILE
from trainer.storage import LocalLocation, Location
from trainer.storage.placing import drafts_for

__all__ = ["EXPORT_NAMES", "ExportDraft", "check_exportable", "draft_export"]

EXPORT_NAMES = (DIFFUSERS_FILE, COMFY_FILE, PIPELINE, SINGLE_FILE, CONTROLNET)
"""The files and folders that an export can consist of."""

# Each writes one format into a folder, and returns the names of the files or folders that it has written there.
_WRITERS = {
    "lora": export_lora,
    "pipeline": export_pipeline,
    "single-file": export_single_file,
    "controlnet": export_controlnet,
}


@dataclass(frozen=True)
class ExportDraft:
    """A complete export in a temporary folder."""

    folder: LocalLocation
    names: list[str]
    """Its files and folders, out of `EXPORT_NAMES`."""


def check_exportable(config: Config, family: Family) -> None:
    """Refuse a run whose final export could not be written."""
    _check_formats(family, create_method(config, family).export_formats())


@contextmanager
def draft_export(
    config: Config, family: Family, trained: Trained, destination: Location, formats: Collection[str] = ()
) -> Iterator[ExportDraft]:
    """Write `formats`, or else those that the config asks for. The caller's block moves them to `destination`."""
    method = method_of_weights(trained, config, family)
    formats = method.export_formats(formats, trained.strength)
    _check_formats(family, formats)

    # The same command gets the same key, by which it finds what an interrupted attempt has left behind.
    description = describe_export(trained, method, "pipeline")
    key = digest_values(config.output_dir, config.export.dtype, config.export.averaged, formats, description)
    with activity.phase("exporting"), drafts_for(destination, key) as folder:
        names = []
        for file_format in formats:
            metadata = describe_export(trained, method, file_format)
            names += _WRITERS[file_format](trained, family, config.export.dtype, metadata, folder)
        yield ExportDraft(folder, names)


def _check_formats(family: Family, formats: Collection[str]) -> None:
    if "pipeline" in formats:
        check_pipeline(family)
    if "single-file" in formats:
        check_single_file(family)
