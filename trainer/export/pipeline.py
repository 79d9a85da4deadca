"""Folders for diffusers' `from_pretrained`: the base pipeline with the trained denoiser, or a trained ControlNet."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.config.schema import Precision
from trainer.families import Family
from trainer.families.inputs import DTYPES, Tensors
from trainer.families.loading.files import INDEX, MODULAR_INDEX
from trainer.families.models.controlnets import CONTROLNET
from trainer.methods.trained import NamedTensors, Trained, cast_for_export
from trainer.storage import LocalLocation, Location
from trainer.storage.safetensors_header import HEADER_START, read_header

PIPELINE = "pipeline"
_SHARD_BYTES = 5_000_000_000
_WEIGHTS_STEM = "diffusion_pytorch_model"
_OPTIONAL_COMPONENTS = ("safety_checker", "feature_extractor")  # copies of Stable Diffusion often come without them


def check_pipeline(family: Family) -> None:
    """Refuse to export a pipeline on a host that lacks some of its components."""
    files = family.files
    needed = [name for name in files.components if name not in _OPTIONAL_COMPONENTS]
    if absent := [files.stored_name(name) for name in needed if not files.provides(name)]:
        raise UsageError(
            f"A pipeline cannot be exported, since {files.pipeline_path} lacks its {', '.join(absent)} on this host. "
            "Copy them there. A LoRA can be exported without them, with export.merged set to false."
        )


def export_pipeline(
    trained: Trained, family: Family, precision: Precision, metadata: Mapping[str, str], folder: LocalLocation
) -> list[str]:
    """Write `pipeline/`. Components that training has changed are saved anew, and the others are copied."""
    files = family.files
    dtype = DTYPES[precision]
    components = [name for name in files.components if files.provides(name)]
    with (folder / PIPELINE).staged() as staged:
        denoiser_folder = staged.path / files.stored_name(family.denoiser)
        weights = trained.full_state(family, family.denoiser, dtype)
        _save_network(weights, files.config(family.denoiser), precision, metadata, denoiser_folder)

        for component in sorted(set(components) - {family.denoiser}):
            if trained.adapters_of(family, component):
                encoder = family.components.load(component, torch.float32)
                trained.merged_into(encoder, family, component, dtype)
                encoder.to(dtype).save_pretrained(staged.path / component)
            else:
                _copy_component(family, component, staged / files.stored_name(component))

        scheduler = family.components.scheduler_config
        (staged / "scheduler/scheduler_config.json").write(json.dumps(scheduler, indent=2).encode())
        index = _pipeline_index(family, components)
        (staged / (MODULAR_INDEX if files.is_modular else INDEX)).write(json.dumps(index, indent=2).encode())
    return [PIPELINE]


def export_controlnet(
    trained: Trained, family: Family, precision: Precision, metadata: Mapping[str, str], folder: LocalLocation
) -> list[str]:
    """Write `controlnet/`, which holds that network alone."""
    settings = json.loads(family.components.on_meta_device(CONTROLNET).to_json_string())
    settings.pop("_name_or_path", None)
    with (folder / CONTROLNET).staged() as staged:
        weights = trained.full_state(family, CONTROLNET, DTYPES[precision])
        _save_network(weights, settings, precision, metadata, staged.path)
    return [CONTROLNET]


def _pipeline_index(family: Family, components: Iterable[str]) -> dict[str, Any]:
    """The base's `model_index.json`, changed to list the run's scheduler and only these components."""
    files = family.files
    index = files.index | {"scheduler": ["diffusers", family.components.scheduler_config["_class_name"]]}
    index |= {name: [None, None] for name in files.components if name not in components}
    if files.is_modular:
        for name in components:
            source = {"pretrained_model_name_or_path": PIPELINE, "subfolder": name, "type_hint": index[name]}
            index[name] = [*index[name], source]
    return index


def _copy_component(family: Family, component: str, folder: Location) -> None:
    """Copy a component's files. `model.fp16.safetensors` loses its `fp16`, so that loading needs no `variant`."""
    variant = family.files.variant(component)
    for file in family.files.fetch(component):
        name = file.name
        is_shard = "-of-" in name  # which must keep the name that its index gives it
        if variant and not is_shard:
            name = name.replace(f".{variant}.", ".")
        (folder / name).upload(file)
        activity.current().advance()


def _save_network(
    weights: NamedTensors, settings: dict[str, Any], precision: Precision, metadata: Mapping[str, str], folder: Path
) -> None:
    """Save a network shard by shard. `save_pretrained` would need it all in memory, up to 129 GB in fp32."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))

    # A shard's name includes how many there are, so each is named only when all have been written.
    names_by_file: dict[Path, list[str]] = {}
    total_bytes = 0
    for number, shard in enumerate(_shards(weights, precision)):
        file = folder / str(number)
        save_file(shard, file, dict(metadata))
        _sort_header(file)
        names_by_file[file] = list(shard)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # before the next one is read

    if len(names_by_file) == 1:
        file.rename(folder / f"{_WEIGHTS_STEM}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(names_by_file.items(), 1):
        shard_name = f"{_WEIGHTS_STEM}-{number:05}-of-{len(names_by_file):05}.safetensors"
        file.rename(folder / shard_name)
        weight_map |= dict.fromkeys(names, shard_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / f"{_WEIGHTS_STEM}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(weights: NamedTensors, precision: Precision) -> Iterator[Tensors]:
    shard: Tensors = {}
    shard_bytes = 0
    for name, tensor in weights:
        if shard_bytes >= _SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
        shard[name] = cast_for_export(name, tensor, precision)
        shard_bytes += shard[name].nbytes
        activity.current().advance(0)
    yield shard


def _sort_header(file: Path) -> None:
    """Sort a safetensors header in place. The library shuffles it, and a repeated export must have the same bytes."""
    shuffled = read_header(LocalLocation(file))
    header = json.dumps(json.loads(shuffled), sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    with file.open("r+b") as stream:
        stream.seek(HEADER_START)
        stream.write(header.ljust(len(shuffled)))
