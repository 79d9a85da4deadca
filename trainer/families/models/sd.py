"""Stable Diffusion 1.5 and 2.x (Rombach et al. 2022)."""

import re
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.base.errors import UsageError
from trainer.config.schema import Precision
from trainer.families.base import Family, Models
from trainer.families.distilled import FewSteps, distillation_in_scheduler
from trainer.families.inputs import Inputs, Rows, Sizes
from trainer.families.inputs.text import Text, execution_device
from trainer.families.loading import ldm
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import LoraLayout

_CHUNKS = {77: 1, 150: 2, 225: 3, 300: 4}
_CROSS_ATTENTION = "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"
UNET_CHANNELS = {"input_blocks.0.0.weight": 4}
_SIGNATURES = (
    Signature({_CROSS_ATTENTION: 768}, "stable-diffusion-v1-5/stable-diffusion-v1-5", UNET_CHANNELS),
    Signature({_CROSS_ATTENTION: 1024}, None, UNET_CHANNELS),  # at 768 px it predicts v, and at 512 px the noise
)


class ClipText(Text):
    default_tokens = 77
    takes_clip_skip: ClassVar[bool] = True

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        """CLIP reads a long caption in parts, each as a prompt of its own. The first gives the pooled embedding."""
        parts = [self._split(pipeline, caption) for caption in captions]
        return self._joined([self._encode_part(pipeline, list(texts)) for texts in zip(*parts, strict=True)])

    def _split(self, pipeline: Any, caption: str) -> list[str]:
        """Split a caption between words. The last part takes the rest, which the pipeline truncates."""
        parts: list[list[str]] = [[] for _ in range(_CHUNKS[self.max_tokens])]
        if len(parts) == 1:
            return [caption]
        filling = used = 0
        for word in caption.split():
            tokens = self._count_tokens(pipeline, word) - 2  # its start and end are the part's
            if used and used + tokens > self.default_tokens - 2 and filling < len(parts) - 1:
                filling, used = filling + 1, 0
            parts[filling].append(word)
            used += tokens
        return list(map(" ".join, parts))

    def _joined(self, parts: list[Rows]) -> Rows:
        return parts[0] | {"sequence": torch.cat([part["sequence"] for part in parts], dim=1)}

    def _encode_part(self, pipeline: Any, captions: list[str]) -> Rows:
        encoder, device = pipeline.text_encoder, execution_device(pipeline.text_encoder)
        if self._components.config.clip_skip == 1:
            return {"sequence": pipeline.encode_prompt(captions, device, 1, False)[0]}
        # The pipeline's own clip_skip fails, as it looks for the norm where transformers no longer has it.
        options = {"padding": "max_length", "max_length": self.default_tokens, "truncation": True}
        tokens = pipeline.tokenizer(captions, **options, return_tensors="pt").input_ids.to(device)
        states = encoder(tokens, output_hidden_states=True).hidden_states
        return {"sequence": encoder.final_layer_norm(states[-self._components.config.clip_skip])}

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        width = self._components.denoiser_settings["cross_attention_dim"]
        return {"sequence": (self.default_tokens * _CHUNKS[self.max_tokens], width)}

    @property
    def settings(self) -> dict[str, Any]:
        index, config = self._components.files.index, self._components.config
        settings = {key: value for key, value in index.items() if key == "force_zeros_for_empty_prompt"}
        return settings | config.model_dump(include={"clip_skip"}, exclude_defaults=True) | super().settings

    def _published_precision(self) -> Precision:
        return "fp32"


class SDLora(LoraLayout):
    @cached_property
    def text_layers(self) -> dict[str, torch.Size]:
        return {
            f"{component}.{name}": layer.weight.shape
            for component in self._components.text_encoders
            for name, layer in self._components.on_meta_device(component).named_modules()
            if isinstance(layer, nn.Linear) and ".layers." in name
        }

    @property
    def metadata(self) -> dict[str, str]:
        """A1111 takes a LoRA that has metadata but none of kohya's keys for SD 1's, and hides it from other models."""
        return {"ss_v2": str(ldm.is_sd2(self._components.denoiser_settings))}

    comfy_naming = "kohya"


class SD(Family):
    name = "sd"
    comfy_naming = "kohya"
    trains_text_encoders = True
    pipeline_classes = ("StableDiffusionPipeline",)
    denoiser = "unet"
    single_file = SingleFileFormat(_SIGNATURES, ldm.sd_layout)
    text: ClipText
    _text_class, _lora_class = ClipText, SDLora
    _few_steps = FewSteps(4, 1.0, timestep_spacing="trailing")  # the first step must start from pure noise

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return models["unet"](noisy, timesteps, **self._arguments(inputs))[0]

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {"encoder_hidden_states": inputs["text"]["sequence"], "return_dict": False}

    @property
    def architecture(self) -> str:
        if not ldm.is_sd2(self._settings):
            return "stable-diffusion-v1"
        return "stable-diffusion-v2-768-v" if self._settings["sample_size"] == 96 else "stable-diffusion-v2-512"

    def check_config(self) -> None:
        super().check_config()
        if (tokens := self.text.max_tokens) not in _CHUNKS:
            raise UsageError(f"model.max_tokens is {tokens}, but {self.name} takes one of {list(_CHUNKS)}.")

    def is_unused(self, name: str) -> bool:
        layer = re.match(r"text_encoder\..*layers\.(\d+)\.", name)
        return bool(layer and int(layer[1]) >= self._text_layers_read)

    @property
    def _distillation_in_configs(self) -> str | None:
        return distillation_in_scheduler(self.components.scheduler_config)

    @cached_property
    def _text_layers_read(self) -> int:
        """How many of the first text encoder's layers count. Without `clip_skip`, SD reads all, and SDXL one fewer."""
        skipped = self._config.clip_skip - 1 if self.text.takes_clip_skip else 1
        return self.files.config("text_encoder")["num_hidden_layers"] - skipped
