"""Loading a pipeline's files as diffusers' and transformers' objects."""

import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from trainer.base import activity
from trainer.base.errors import SteadyTuneError, UsageError
from trainer.cluster.memory import is_out_of_memory
from trainer.config.schema import ModelConfig
from trainer.families.loading.architecture import build_on_meta_device
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.headers import open_header
from trainer.families.loading.single_file import ZERO_TERMINAL_SNR

_TOKENIZER_FILES = {
    "its tokenizer_config.json": r"tokenizer_config\.json",
    "a vocabulary, such as tokenizer.json": r"(tokenizer|tekken)\.json|vocab\..*|.*\.model",
}


class Components:
    """A pipeline's components, by their names in model_index.json."""

    def __init__(self, files: ModelFiles, config: ModelConfig, family: str, denoiser: str) -> None:
        self.files, self.config, self.family, self.denoiser = files, config, family, denoiser
        self.pipeline_class: str = files.index["_class_name"]
        self.text_encoders = sorted(name for name in files.components if name.startswith("text_"))
        self.tokenizers = sorted(name for name in files.components if "tokenizer" in name)
        self.settings = cache(self._read_settings)
        self.scheduler_corrections: dict[str, Any] = {}
        """The scheduler's settings in which the published config disagrees with the model's makers."""

    @property
    def denoiser_settings(self) -> dict[str, Any]:
        return self.settings(self.denoiser)

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """Load a frozen component. Without a `dtype`, its weights stay as stored, and are only memory-mapped."""
        files = self.files
        component_class, paths = files.class_of(component), files.fetch(component)
        folder = paths[0].parent
        if component in self.tokenizers:
            _check_tokenizer_files(paths)
        with activity.phase(f"loading {component}"):
            try:
                if not issubclass(component_class, nn.Module):
                    return component_class.from_pretrained(folder)
                model, report = component_class.from_pretrained(
                    folder,
                    variant=files.variant(component),
                    dtype=dtype or _stored_dtype(paths),
                    use_safetensors=True,
                    output_loading_info=True,
                )
            except Exception as error:  # the libraries raise every kind of error on a damaged file
                if isinstance(error, SteadyTuneError | MemoryError) or is_out_of_memory(error):
                    raise
                raise UsageError(f"Cannot load {folder}. Is its download complete? {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}.")
        return model.requires_grad_(False)

    def on_meta_device(self, component: str) -> Any:
        """Build a component from its config, without weights."""
        return build_on_meta_device(self.files.class_of(component), self.files.config(component))

    @property
    def scheduler_config(self) -> dict[str, Any]:
        """The model's scheduler config, changed to match the objective that this config trains."""
        kind = self.config.prediction_type
        config = self.files.config("scheduler") | self.scheduler_corrections
        config["_class_name"] = self.files.index["scheduler"][1]
        config |= ZERO_TERMINAL_SNR if self.config.zero_terminal_snr else {}
        can_rescale = "rescale_betas_zero_snr" in inspect.signature(self.files.class_of("scheduler")).parameters
        if config.get("rescale_betas_zero_snr") and not can_rescale:
            config |= {"_class_name": "DDIMScheduler", "clip_sample": False}
        return config | ({} if kind in ("auto", "flow") else {"prediction_type": kind})

    def load_scheduler(self) -> Any:
        return getattr(diffusers, self.scheduler_config["_class_name"]).from_config(self.scheduler_config)

    def assemble(self, parts: dict[str, Any]) -> Any:
        """The stock pipeline with only these components in it."""
        name = self._pipeline_class_for(parts)
        pipeline_class = self.files.own_classes.get(name) or getattr(diffusers, name)
        if self.files.is_modular:
            (pipeline := pipeline_class()).update_components(**parts)
            return pipeline
        arguments = self.files.index | dict.fromkeys(self.files.slots) | {"requires_safety_checker": False} | parts
        accepted = inspect.signature(pipeline_class).parameters
        return pipeline_class(**{name: value for name, value in arguments.items() if name in accepted})

    def _pipeline_class_for(self, parts: dict[str, Any]) -> str:
        return self.pipeline_class

    def _read_settings(self, component: str) -> dict[str, Any]:
        """A component's config, with the defaults that an older file leaves out."""
        parameters = inspect.signature(self.files.class_of(component).__init__).parameters
        return {name: parameter.default for name, parameter in parameters.items()} | self.files.config(component)


def _check_tokenizer_files(paths: list[Path]) -> None:
    """transformers takes defaults for a missing file, down to a vocabulary in which every word is unknown."""
    for what, pattern in _TOKENIZER_FILES.items():
        if not any(re.fullmatch(pattern, path.name) for path in paths):
            raise UsageError(f"{paths[0].parent} lacks {what}. Download or copy the model again.")


def _stored_dtype(paths: list[Path]) -> torch.dtype:
    """The dtype of the stored weights, or fp32 for a mixture, since it holds them all exactly."""
    files = [path for path in paths if path.suffix == ".safetensors"]
    found = {stored.dtype for file in files for stored in open_header(file, "model.path").tensors.values()}
    floating = "+".join(sorted(found & {"F32", "BF16", "F16"}))
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(floating, torch.float32)
