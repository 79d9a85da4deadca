"""What a family must say about itself, and the defaults that most share."""

import importlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from trainer import activity
from trainer.config.schema import ModelConfig, Precision
from trainer.errors import UsageError
from trainer.families.files import ModelFiles
from trainer.families.objectives import Diffusion, Objective

Tensors = dict[str, Tensor]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Family(ABC):
    name: ClassVar[str]
    pipeline_class: ClassVar[str]
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    denoiser: ClassVar[str] = "unet"
    text_precision: ClassVar[Precision] = "fp32"
    text_version: ClassVar[int] = 1
    """Part of every caption's key. Raise it when `encode_text` would give other tensors."""

    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self.files, self._config = files, config

    @abstractmethod
    def encode_text(self, pipeline: Any, captions: list[str]) -> Tensors:
        """The tensors that the stock pipeline's `__call__` makes of these prompts, one row each."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Tensors, views: Tensor) -> Tensor:
        """Call the denoiser as the stock pipeline does. `views` has a row of `View`'s fields for each sample."""

    @abstractmethod
    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of one row of `encode_text`, from the configs alone."""

    def encode_unconditional(self, pipeline: Any) -> Tensors:
        """What the stock pipeline guides away from when it has no negative prompt."""
        return self.encode_text(pipeline, [""])

    def count_truncated(self, pipeline: Any, captions: list[str]) -> int:
        tokenizer = pipeline.tokenizer
        return sum(len(ids) > tokenizer.model_max_length for ids in tokenizer(captions, verbose=False).input_ids)

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensors:
        """The posterior's mean and deviation, in the denoiser's units, of pixels in [-1, 1]."""
        posterior = vae.encode(pixels).latent_dist
        mean, std, config = posterior.mean.float(), posterior.std.float(), vae.config
        if config.latents_mean is not None and config.latents_std is not None:
            centre, spread = (mean.new_tensor(x).view(-1, 1, 1) for x in (config.latents_mean, config.latents_std))
            mean, std = (mean - centre) / spread, std / spread
        return {"mean": mean * config.scaling_factor, "std": std * config.scaling_factor}

    def objective(self) -> Objective:
        return Diffusion(self.files.config("scheduler", "scheduler_config.json"), self._config.prediction_type)

    @property
    def text_components(self) -> list[str]:
        return sorted(name for name in self.files.components if name.startswith(("text_encoder", "tokenizer")))

    @property
    def text_settings(self) -> dict[str, Any]:
        """The pipeline's own options, which can change the text tensors."""
        return {key: value for key, value in self.files.index.items() if key == "force_zeros_for_empty_prompt"}

    @property
    def side_multiple(self) -> int:
        return int(2 ** (len(self.files.config("vae")["block_out_channels"]) - 1))

    @property
    def native_resolution(self) -> int:
        return int(self.files.config(self.denoiser)["sample_size"]) * self.side_multiple

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units to shard, inner ones first."""
        return self._modules_of(denoiser, "_repeated_blocks", "_no_split_modules")

    def repeated_blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units to compile."""
        return self._modules_of(denoiser, "_repeated_blocks")

    def _modules_of(self, denoiser: Any, *lists: str) -> list[nn.Module]:
        # diffusers names a model's blocks only in these private lists, and its own calls on them allow no sharding.
        kinds = {kind for name in lists for kind in getattr(denoiser, name) or ()}
        modules = reversed(list(denoiser.modules()))
        return [module for module in modules if kinds & {kind.__name__ for kind in type(module).__mro__}]

    def latent_shape(self, height: int, width: int) -> tuple[int, ...]:
        return self.files.config("vae")["latent_channels"], height // self.side_multiple, width // self.side_multiple

    def build_without_weights(self, component: str) -> Any:
        with torch.device("meta"):
            return self._class_of(component).from_config(self.files.config(component))

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """Without a `dtype`, the weights stay as they are stored, and are only mapped into memory."""
        component_class, paths = self._class_of(component), self.files.fetch(component)
        folder = paths[0].parent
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
            except (OSError, SafetensorError, ValueError) as error:
                raise UsageError(f"Cannot load {folder}. Is its download complete? {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}.")
        return model.requires_grad_(False)

    def load_text_pipeline(self, dtype: torch.dtype, device: torch.device) -> Any:
        """The stock pipeline with nothing in it but its tokenizers and text encoders."""
        parts = dict.fromkeys(self.files.components) | {name: self.load(name, dtype) for name in self.text_components}
        for part in parts.values():
            if isinstance(part, nn.Module):
                part.to(device)
        return getattr(diffusers, self.pipeline_class)(**parts, **self.text_settings)

    def _class_of(self, component: str) -> Any:
        library, class_name = self.files.index[component]
        if library not in ("diffusers", "transformers"):
            raise UsageError(
                f"model.path: its {component} comes from `{library}`, and a model's own code is never run."
            )
        return getattr(importlib.import_module(library), class_name)


def _stored_dtype(paths: list[Path]) -> torch.dtype:
    """fp32 for a mixture, since it holds them all exactly."""
    found = set()
    for path in (path for path in paths if path.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floating = "+".join(sorted(found & {"F32", "BF16", "F16"}))
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(floating, torch.float32)
