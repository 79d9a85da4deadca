"""Folders for diffusers' `from_pretrained`: the base pipeline with the trained denoiser, or a trained ControlNet."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer import activity
from trainer.config import Config
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.families.base import Family
from trainer.families.inputs import DTYPES, Tensors
from trainer.families.loading.controlnet import CONTROLNET
from trainer.families.loading.files import INDEX, MODULAR_INDEX
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location
from trainer.storage.local import scratch_folder

log = logging.getLogger(__name__)

_SHARD_BYTES = 5_000_000_000
_STEM = "diffusion_pytorch_model"


def export_pipeline(config: Config, family: Family, trained: Trained, folder: Location) -> list[Location]:
    files = family.files
    others = [name for name in files.components if name != family.denoiser]
    absent = [name for name in others if not files.provides(name)]
    index_name = MODULAR_INDEX if files.is_modular else INDEX
    with _staged(folder / "pipeline", index_name) as staged:
        own_folder = staged.path / files.stored_name(family.denoiser)
        _save_network(config, family, trained, own_folder, files.config(family.denoiser))
        for component in sorted(set(others) - set(absent)):
            if trained.adapters_of(family, component):
                merged = trained.merged_into(family.components.load(component, torch.float32), family, component)
                merged.to(DTYPES[config.export.dtype]).save_pretrained(staged.path / component)
                continue
            for file in files.fetch(component):
                _copy_as_plain_variant(file, staged / files.stored_name(component), files.variant(component))
                activity.current().advance()
        scheduler = family.components.scheduler_config
        (staged / "scheduler/scheduler_config.json").write(json.dumps(scheduler, indent=2).encode())
        index = files.index | {"scheduler": ["diffusers", scheduler["_class_name"]]}
        for name in files.components if files.is_modular else ():
            source = {"pretrained_model_name_or_path": "pipeline", "subfolder": name, "type_hint": index[name]}
            index[name] = [*index[name], source]
        (staged / index_name).write(json.dumps(index, indent=2).encode())
    if absent:
        log.warning(
            "%s lacks %s, as this host does. Copy them in, or run the same command on a host that has them.",
            folder / "pipeline",
            ", ".join(map(files.stored_name, absent)),
        )
    return [folder / "pipeline"]


def export_controlnet(config: Config, family: Family, trained: Trained, folder: Location) -> list[Location]:
    settings = json.loads(family.components.on_meta_device(CONTROLNET).to_json_string())
    settings.pop("_name_or_path", None)
    with _staged(folder / CONTROLNET, "config.json") as staged:
        _save_network(config, family, trained, staged.path, settings)
    return [folder / CONTROLNET]


@contextmanager
def _staged(target: Location, marker: str) -> Iterator[LocalLocation]:
    if isinstance(target, LocalLocation):
        with target.staged() as folder:
            yield folder
        return
    with scratch_folder() as folder:
        yield folder
        (target / marker).remove()  # goes first and comes last: without it, nothing loads a half-written folder
        target.remove()
        for file in sorted(folder.files(), key=lambda file: file.path == marker):
            (target / file.path).upload(folder.path / file.path)


def _save_network(config: Config, family: Family, trained: Trained, folder: Path, settings: dict[str, Any]) -> None:
    """Save the trained network shard by shard. `save_pretrained` would need it all in memory, up to 129 GB in fp32."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    metadata, contents, size = describe_export(config, family, trained, is_lora=False), [], 0
    for number, shard in enumerate(_shards(config, family, trained)):
        save_file(shard, folder / str(number), metadata)
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / f"{_STEM}.safetensors")
        return
    where: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (folder / str(number)).rename(folder / f"{_STEM}-{number + 1:05}-of-{len(contents):05}.safetensors")
        where |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": size}, "weight_map": where}
    (folder / f"{_STEM}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(config: Config, family: Family, trained: Trained) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in trained.full_state(family, family.networks[0]):
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = cast_for_export(name, tensor, config.export.dtype)
        size += shard[name].nbytes
        activity.current().advance(0)
    yield shard


def _copy_as_plain_variant(file: Path, folder: Location, variant: str | None) -> None:
    """Drop the variant from the name, so that loading needs no `variant`. Shards keep the names in their index."""
    plain_name = file.name.replace(f".{variant}.", ".") if variant and "-of-" not in file.name else file.name
    (folder / plain_name).upload(file)
