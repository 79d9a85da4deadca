"""Stable Diffusion 1.5 and 2.x (Rombach et al. 2022)."""

import re
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.config.schema import Precision, TimestepsConfig
from trainer.errors import UsageError
from trainer.families.base import Family, Tensors, Text
from trainer.families.loading import ldm
from trainer.families.loading.single_file import Signature
from trainer.families.lora import Lora, is_text_layer, kohya_layout
from trainer.families.objectives import Diffusion, Objective

_CHUNKS = {77: 1, 150: 2, 225: 3, 300: 4}
_CROSS_ATTENTION = "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"


class SD(Family):
    name = "sd"
    pipeline_class = "StableDiffusionPipeline"
    denoiser = "unet"
    signatures: ClassVar[tuple[Signature, ...]] = (
        Signature({_CROSS_ATTENTION: 768}, "stable-diffusion-v1-5/stable-diffusion-v1-5"),
        Signature({_CROSS_ATTENTION: 1024}, None),  # at 768 px it predicts v, and at 512 px the noise
    )
    default_tokens = 77
    has_single_file = True
    takes_clip_skip: ClassVar[bool] = True

    def check_config(self) -> None:
        super().check_config()
        if self.max_tokens not in _CHUNKS:
            raise UsageError(f"model.max_tokens is {self.max_tokens}, but {self.name} takes one of {list(_CHUNKS)}.")

    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        """CLIP reads a long caption in parts, each as a prompt of its own. The first gives the pooled embedding."""
        parts = [self._split(pipeline, caption) for caption in captions]
        return self._joined([self._encode_part(pipeline, list(texts)) for texts in zip(*parts, strict=True)])

    def _split(self, pipeline: Any, caption: str) -> list[str]:
        """Between words. The last part takes all that is left, and the pipeline cuts it."""
        parts: list[list[str]] = [[] for _ in range(_CHUNKS[self.max_tokens])]
        if len(parts) == 1:
            return [caption]
        filling = used = 0
        for word in caption.split():
            tokens = self.count_tokens(pipeline, word) - 2  # its start and end are the part's
            if used and used + tokens > self.default_tokens - 2 and filling < len(parts) - 1:
                filling, used = filling + 1, 0
            parts[filling].append(word)
            used += tokens
        return list(map(" ".join, parts))

    def _joined(self, parts: list[Text]) -> Text:
        return parts[0] | {"sequence": torch.cat([part["sequence"] for part in parts], dim=1)}

    def _encode_part(self, pipeline: Any, captions: list[str]) -> Text:
        encoder = pipeline.text_encoder
        if self._config.clip_skip == 1:
            return {"sequence": pipeline.encode_prompt(captions, encoder.device, 1, False)[0]}
        # The pipeline's own clip_skip fails, as it looks for the norm where transformers no longer has it.
        options = {"padding": "max_length", "max_length": self.default_tokens, "truncation": True}
        tokens = pipeline.tokenizer(captions, **options, return_tensors="pt").input_ids.to(encoder.device)
        states = encoder(tokens, output_hidden_states=True).hidden_states
        return {"sequence": encoder.final_layer_norm(states[-self._config.clip_skip])}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.default_tokens * _CHUNKS[self.max_tokens], self.settings["cross_attention_dim"])}

    @property
    def text_settings(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.files.index.items() if key == "force_zeros_for_empty_prompt"}
        return settings | self._config.model_dump(include={"clip_skip"}, exclude_defaults=True) | super().text_settings

    @property
    def text_precision(self) -> Precision:
        return "fp32"

    @cached_property
    def text_layers(self) -> dict[str, torch.Size]:
        return {
            f"{component}.{name}": layer.weight.shape
            for component in self.text_components
            if is_text_layer(component)
            for name, layer in self.on_meta_device(component).named_modules()
            if isinstance(layer, nn.Linear) and ".layers." in name
        }

    def is_unused(self, name: str) -> bool:
        if layer := re.match(r"text_encoder\..*layers\.(\d+)\.", name):
            return int(layer[1]) >= self._text_layers_read
        return super().is_unused(name)

    @cached_property
    def _text_layers_read(self) -> int:
        """Of the first encoder. Without `clip_skip`, SD reads all, and SDXL all but the last."""
        skipped = self._config.clip_skip - 1 if self.takes_clip_skip else 1
        return self.files.config("text_encoder")["num_hidden_layers"] - skipped

    def objective(self, timesteps: TimestepsConfig) -> Objective:
        return Diffusion(self.scheduler_config, self._config.prediction_type, timesteps)

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        return denoiser(noisy, timesteps, encoder_hidden_states=text["sequence"], return_dict=False)[0]

    @property
    def architecture(self) -> str:
        if not self._is_version_2:
            return "stable-diffusion-v1"
        return "stable-diffusion-v2-768-v" if self.settings["sample_size"] == 96 else "stable-diffusion-v2-512"

    @property
    def lora_metadata(self) -> dict[str, str]:
        """A1111 takes any LoRA with metadata but without kohya's keys for one of SD 1, and hides it from the others."""
        return {"ss_v2": str(self._is_version_2)}

    def comfy_layout(self, lora: Lora) -> Tensors:
        return kohya_layout(lora)

    def single_file_layout(self, component: str, weights: Tensors) -> Tensors:
        if component == "unet":
            return ldm.unet_layout(weights, self.settings)
        if component == "vae":
            return ldm.vae_layout(weights)
        if self._is_version_2:
            return ldm.open_clip_layout(weights, "cond_stage_model.model.")
        return ldm.clip_layout(weights, "cond_stage_model.transformer.")

    @property
    def _is_version_2(self) -> bool:
        return bool(self.settings["use_linear_projection"])
