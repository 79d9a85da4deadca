"""Folders for diffusers' `from_pretrained`: the base pipeline with the trained denoiser, or a trained ControlNet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.families.base import Family
from trainer.families.inputs import DTYPES, Tensors
from trainer.families.loading.controlnet import CONTROLNET
from trainer.families.loading.files import INDEX, MODULAR_INDEX
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location
from trainer.storage.safetensors_header import HEADER_START, read_header

PIPELINE = "pipeline"
_SHARD_BYTES = 5_000_000_000
_STEM = "diffusion_pytorch_model"
_DISPENSABLE = ("safety_checker", "feature_extractor")  # copies of Stable Diffusion often come without them


def check_pipeline(family: Family) -> None:
    files = family.files
    needed = [name for name in files.components if name not in _DISPENSABLE]
    if absent := [files.stored_name(name) for name in needed if not files.provides(name)]:
        raise UsageError(
            f"A pipeline cannot be exported, since {files.pipeline_path} lacks its {', '.join(absent)} on this host. "
            "Copy them there. A LoRA can be exported without them, with export.merged set to false."
        )


def export_pipeline(config: Config, family: Family, trained: Trained, folder: LocalLocation) -> list[str]:
    files = family.files
    components = [name for name in files.components if files.provides(name)]
    with (folder / PIPELINE).staged() as staged:
        own_folder = staged.path / files.stored_name(family.denoiser)
        _save_network(config, family, trained, own_folder, files.config(family.denoiser))
        for component in sorted(set(components) - {family.denoiser}):
            if trained.adapters_of(family, component):
                encoder, dtype = family.components.load(component, torch.float32), DTYPES[config.export.dtype]
                trained.merged_into(encoder, family, component, dtype).to(dtype).save_pretrained(
                    staged.path / component
                )
                continue
            for file in files.fetch(component):
                _copy_as_plain_variant(file, staged / files.stored_name(component), files.variant(component))
                activity.current().advance()
        scheduler = family.components.scheduler_config
        (staged / "scheduler/scheduler_config.json").write(json.dumps(scheduler, indent=2).encode())
        index = files.index | {"scheduler": ["diffusers", scheduler["_class_name"]]}
        index |= {name: [None, None] for name in files.components if name not in components}
        for name in components if files.is_modular else ():
            source = {"pretrained_model_name_or_path": PIPELINE, "subfolder": name, "type_hint": index[name]}
            index[name] = [*index[name], source]
        (staged / (MODULAR_INDEX if files.is_modular else INDEX)).write(json.dumps(index, indent=2).encode())
    return [PIPELINE]


def export_controlnet(config: Config, family: Family, trained: Trained, folder: LocalLocation) -> list[str]:
    settings = json.loads(family.components.on_meta_device(CONTROLNET).to_json_string())
    settings.pop("_name_or_path", None)
    with (folder / CONTROLNET).staged() as staged:
        _save_network(config, family, trained, staged.path, settings)
    return [CONTROLNET]


def _save_network(config: Config, family: Family, trained: Trained, folder: Path, settings: dict[str, Any]) -> None:
    """Save the trained network shard by shard. `save_pretrained` would need it all in memory, up to 129 GB in fp32."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    metadata, contents, size = describe_export(config, family, trained, is_lora=False), [], 0
    for number, shard in enumerate(_shards(config, family, trained)):
        save_file(shard, folder / str(number), metadata)
        _sort_header(folder / str(number))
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


def _sort_header(file: Path) -> None:
    """The library shuffles the metadata, and an export is recognised as the same again by its bytes."""
    shuffled = read_header(LocalLocation(file))
    header = json.dumps(json.loads(shuffled), sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    with file.open("r+b") as stream:
        stream.seek(HEADER_START)
        stream.write(header.ljust(len(shuffled)))


def _shards(config: Config, family: Family, trained: Trained) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in trained.full_state(family, family.networks[0], DTYPES[config.export.dtype]):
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
