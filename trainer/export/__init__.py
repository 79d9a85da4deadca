"""Trained weights in the layouts that other programs load."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.export.lora import export_lora
from trainer.export.metadata import describe_export
from trainer.export.pipeline import PIPELINE, check_pipeline, export_controlnet, export_pipeline
from trainer.export.single_file import SINGLE_FILE, check_single_file, export_single_file
from trainer.families import Family
from trainer.families.loading.controlnet import CONTROLNET
from trainer.methods.lora.files import COMFY_FILE, DIFFUSERS_FILE
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location
from trainer.storage.placing import drafts_for

__all__ = ["EXPORT_NAMES", "Draft", "check_exportable", "draft_export"]

EXPORT_NAMES = (DIFFUSERS_FILE, COMFY_FILE, PIPELINE, SINGLE_FILE, CONTROLNET)
"""The files and folders that an export can consist of."""

_WRITERS: dict[str, Callable[[Config, Family, Trained, LocalLocation], list[str]]] = {
    "lora": export_lora,
    "pipeline": export_pipeline,
    "single-file": export_single_file,
    "controlnet": export_controlnet,
}


@dataclass(frozen=True)
class Draft:
    """A complete export in a temporary folder."""

    folder: LocalLocation
    names: list[str]
    """Its files and folders, out of `EXPORT_NAMES`."""


@contextmanager
def draft_export(
    config: Config, family: Family, trained: Trained, destination: Location, formats: Collection[str] = ()
) -> Iterator[Draft]:
    """Write `formats`, or else those that the config asks for. The block moves them to `destination`."""
    chosen = _choose_formats(config, trained, formats)
    _check_formats(family, chosen)
    description = describe_export(config, family, trained, is_lora=False)
    key = digest_values(config.output_dir, config.export.dtype, config.export.averaged, chosen, description)
    with activity.phase("exporting"), drafts_for(destination, key) as folder:
        yield Draft(folder, [name for kind in chosen for name in _WRITERS[kind](config, family, trained, folder)])


def check_exportable(config: Config, family: Family) -> None:
    """Refuse a run whose final export could not be written."""
    if config.method != "controlnet":
        _check_formats(family, _configured_formats(config, is_lora=config.method == "lora"))


def _check_formats(family: Family, formats: Collection[str]) -> None:
    if "pipeline" in formats:
        check_pipeline(family)
    if "single-file" in formats:
        check_single_file(family)


def _configured_formats(config: Config, *, is_lora: bool) -> list[str]:
    wanted = {
        "lora": is_lora,
        "pipeline": config.export.merged or not is_lora,
        "single-file": config.export.single_file,
    }
    return [kind for kind, is_wanted in wanted.items() if is_wanted]


def _choose_formats(config: Config, trained: Trained, formats: Collection[str]) -> list[str]:
    if config.method == "controlnet":
        if trained.strength != 1:
            raise UsageError("--strength cannot be exported for a ControlNet. Its pipeline takes a conditioning scale.")
        if others := set(formats) - {"controlnet"}:
            raise UsageError(f"This is a ControlNet, so there is no format `{min(others)}`, only controlnet.")
        return ["controlnet"]
    known = [kind for kind in _WRITERS if kind != "controlnet"]
    if unknown := set(formats) - set(known):
        raise UsageError(f"There is no format `{min(unknown)}`, only {', '.join(known)}.")
    if "lora" in formats and not trained.lora:
        raise UsageError("This is a full model, so there is no LoRA to export.")
    return [kind for kind in known if kind in formats] or _configured_formats(config, is_lora=bool(trained.lora))
