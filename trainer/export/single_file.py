"""A full model in one file, as ComfyUI, Forge and A1111 load it."""

import torch
from safetensors.torch import save_file

from trainer import activity
from trainer.config import Config
from trainer.errors import UsageError
from trainer.export.casting import cast_for_export
from trainer.export.metadata import describe_export
from trainer.families import FAMILIES, Family
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location
from trainer.storage.local import scratch_folder


def check_single_file(family: Family) -> None:
    if not family.single_file.layout:
        able = " and ".join(kind.name for kind in FAMILIES if kind.single_file.layout)
        raise UsageError(f"A single file (export.single_file) can be written for {able}, but not for {family.name}.")
    if missing := [name for name in _encoders(family) if not family.files.provides(name)]:
        raise UsageError(f"A single file (export.single_file) needs the model's {missing[0]}, which is not here.")


def export_single_file(config: Config, family: Family, trained: Trained, folder: Location) -> list[Location]:
    check_single_file(family)
    layout, settings = family.single_file.layout, family.components.denoiser_settings
    assert layout
    tensors: dict[str, torch.Tensor] = {}
    for component in (family.denoiser, *_encoders(family)):
        weights = trained.full_state(family, component)
        cast = {name: cast_for_export(name, tensor, config.export.dtype) for name, tensor in weights}
        tensors |= {name: tensor.contiguous() for name, tensor in layout(component, cast, settings).items()}
        activity.current().advance()
    scheduler = family.components.scheduler_config
    markers = {
        "v_pred": scheduler.get("prediction_type") == "v_prediction",
        "ztsnr": scheduler.get("rescale_betas_zero_snr"),
    }
    tensors |= {name: torch.empty(0) for name, applies in markers.items() if applies}
    metadata = describe_export(config, family, trained, is_lora=False) | {"modelspec.implementation": "sgm"}

    file = folder / "model.safetensors"
    if isinstance(file, LocalLocation):
        file.replace_by(lambda draft: save_file(tensors, draft, metadata))
    else:
        with scratch_folder() as scratch:
            save_file(tensors, scratch.path / "model.safetensors", metadata)
            file.upload(scratch.path / "model.safetensors")
    return [file]


def _encoders(family: Family) -> list[str]:
    return [*family.latent.encoders, *family.components.text_encoders]
