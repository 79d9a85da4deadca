"""A folder for `DiffusionPipeline.from_pretrained`: the base model's, with the trained denoiser."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer import activity
from trainer.config import Config
from trainer.export.casting import cast_for_export
from trainer.families.base import Family, Tensors
from trainer.families.files import INDEX
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)


def export_pipeline(config: Config, family: Family, weights: Tensors, folder: Location) -> list[Location]:
    files = family.files
    others = [name for name in files.components if name != family.denoiser]
    absent = [name for name in others if not files.provides(name)]
    with _staged(folder / "pipeline") as staged:
        _save_denoiser(config, family, weights, staged.path / family.denoiser)
        for component in sorted(set(others) - set(absent)):
            (staged.path / component).mkdir()
            for file in files.fetch(component):
                _copy_as_plain_variant(file, staged.path / component, files.variant(component))
                activity.current().advance()
        scheduler = files.config("scheduler", "scheduler_config.json") | {"prediction_type": family.objective().name}
        (staged / "scheduler/scheduler_config.json").write(json.dumps(scheduler, indent=2).encode())
        (staged / INDEX).write(json.dumps(files.index, indent=2).encode())
    if absent:
        log.warning(
            "%s lacks %s, as model.path does. Copy them in, or run the same command where the model is whole.",
            folder / "pipeline",
            ", ".join(absent),
        )
    return [folder / "pipeline"]


@contextmanager
def _staged(target: Location) -> Iterator[LocalLocation]:
    if isinstance(target, LocalLocation):
        with target.staged() as folder:
            yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield (folder := LocalLocation(Path(scratch)))
        (target / INDEX).remove()  # goes first and comes last: without it, nothing loads a half-written pipeline
        target.remove()
        for file in sorted(folder.files(), key=lambda file: file.path == INDEX):
            (target / file.path).upload(folder.path / file.path)


def _save_denoiser(config: Config, family: Family, weights: Tensors, folder: Path) -> None:
    denoiser = family.load(family.denoiser)
    trained = {name.removeprefix(f"{family.denoiser}."): tensor for name, tensor in weights.items()}
    denoiser.load_state_dict(cast_for_export(denoiser.state_dict() | trained, config.export.dtype), assign=True)
    denoiser.save_pretrained(folder)


def _copy_as_plain_variant(file: Path, folder: Path, variant: str | None) -> None:
    """So that the export loads without a `variant` argument. An index still finds its shards under their old names."""
    plain_name = file.name.replace(f".{variant}.", ".") if variant and "-of-" not in file.name else file.name
    shutil.copyfile(file, folder / plain_name)
