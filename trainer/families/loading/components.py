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
from trainer.cluster.device import is_out_of_memory
from trainer.config.schema import ModelConfig
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.single_file import ZERO_TERMINAL_SNR
from trainer.families.loading.tensor_files import list_tensors
from trainer.families.loading.weights import build_on_meta_device, skeleton_of

_TOKENIZER_FILES = {
    "its tokenizer_config.json": r"tokenizer_config\.json",
    "a vocabulary, such as tokenizer.json": r"(tokenizer|tekken)\.json|vocab\..*|.*\.model",
}


class Components:
    """A pipeline's components, by their names in model_index.json."""

    def __init__(self, files: ModelFiles, config: ModelConfig, family: str, denoiser: str) -> None:
        """`family` is the family's name, for messages, and `denoiser` is the name of that component."""
        self.files = files
        self.config = config
        self.family = family
        self.denoiser = denoiser
        self.pipeline_class: str = files.index["_class_name"]
        self.text_encoders = sorted(name for name in files.components if name.startswith("text_"))
        self.tokenizers = sorted(name for name in files.components if "tokenizer" in name)
        self.settings = cache(self._read_settings)
        """Gives a component's config, with the defaults that an older file leaves out."""
        self.scheduler_corrections: dict[str, Any] = {}
        """The scheduler's settings in which the published config disagrees with the model's makers."""

    @property
    def denoiser_settings(self) -> dict[str, Any]:
        return self.settings(self.denoiser)

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """Load a frozen component. Without a `dtype`, its weights stay as stored, and are only memory-mapped."""
        component_class = self.files.class_of(component)
        paths = self.files.fetch(component)
        folder = paths[0].parent
        if component in self.tokenizers:
            _check_tokenizer_files(paths)
        with activity.phase(f"loading {component}"):
            try:
                if not issubclass(component_class, nn.Module):
                    return component_class.from_pretrained(folder)
                model, report = component_class.from_pretrained(
                    folder,
                    variant=self.files.variant(component),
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
        """Build a new copy of a component from its config, without weights."""
        return build_on_meta_device(self.files.class_of(component), self.files.config(component))

    def skeleton(self, component: str) -> Any:
        """A component without weights, for reading its layers' names and shapes. It is shared, so never change it."""
        return skeleton_of(self.files.class_of(component), self.files.config(component))

    @property
    def scheduler_config(self) -> dict[str, Any]:
        """The model's scheduler config, with `model.prediction_type` and `model.zero_terminal_snr` applied."""
        config = self.files.config("scheduler") | self.scheduler_corrections
        config["_class_name"] = self.files.index["scheduler"][1]
        if self.config.zero_terminal_snr:
            config |= ZERO_TERMINAL_SNR
        can_rescale = "rescale_betas_zero_snr" in inspect.signature(self.files.class_of("scheduler")).parameters
        if config.get("rescale_betas_zero_snr") and not can_rescale:
            config |= {"_class_name": "DDIMScheduler", "clip_sample": False}
        if self.config.prediction_type not in ("auto", "flow"):
            config["prediction_type"] = self.config.prediction_type
        return config

    def load_scheduler(self) -> Any:
        config = self.scheduler_config
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def assemble(self, parts: dict[str, Any]) -> Any:
        """The stock pipeline with only these components in it."""
        name = self._pipeline_class_for(parts)
        pipeline_class = self.files.own_classes.get(name) or getattr(diffusers, name)
        if self.files.is_modular:
            pipeline = pipeline_class()
            pipeline.update_components(**parts)
            return pipeline
        left_out = dict.fromkeys(self.files.slots)
        arguments = self.files.index | left_out | {"requires_safety_checker": False} | parts
        accepted = inspect.signature(pipeline_class).parameters
        return pipeline_class(**{name: value for name, value in arguments.items() if name in accepted})

    def _pipeline_class_for(self, parts: dict[str, Any]) -> str:
        return self.pipeline_class

    def _read_settings(self, component: str) -> dict[str, Any]:
        parameters = inspect.signature(self.files.class_of(component).__init__).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return defaults | self.files.config(component)


def _check_tokenizer_files(paths: list[Path]) -> None:
    """Refuse a tokenizer that lacks a file. transformers would take defaults, in which every word is unknown."""
    for what, pattern in _TOKENIZER_FILES.items():
        if not any(re.fullmatch(pattern, path.name) for path in paths):
            raise UsageError(f"{paths[0].parent} lacks {what}. Download or copy the model again.")


def _stored_dtype(paths: list[Path]) -> torch.dtype:
    """The dtype of the stored weights, or fp32 for a mixture, since it holds them all exactly."""
    dtypes: set[str] = set()
    for path in paths:
        if path.suffix == ".safetensors":
            dtypes.update(stored.dtype for stored in list_tensors(path, "model.path").tensors.values())
    floating = dtypes & {"F32", "BF16", "F16"}
    if floating == {"BF16"}:
        return torch.bfloat16
    return torch.float16 if floating == {"F16"} else torch.float32
