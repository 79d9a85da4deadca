"""Stable Diffusion 3 and 3.5 (Esser et al. 2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.base import JOINT_ATTENTION, Text
from trainer.families.flow import FlowFamily
from trainer.families.loading.single_file import Signature

_CLIP_TOKENS = 77
_FIRST_BLOCK = "joint_blocks.0.x_block"


class SD3(FlowFamily):
    name = "sd3"
    pipeline_class = "StableDiffusion3Pipeline"
    lora_targets = JOINT_ATTENTION
    signatures = (
        Signature({f"{_FIRST_BLOCK}.attn.qkv.weight": 2432}, "stabilityai/stable-diffusion-3.5-large"),
        Signature({f"{_FIRST_BLOCK}.attn2.qkv.weight": 1536}, "stabilityai/stable-diffusion-3.5-medium"),
        Signature({f"{_FIRST_BLOCK}.attn.qkv.weight": 1536}, "stabilityai/stable-diffusion-3-medium-diffusers"),
    )
    default_tokens = 256
    main_text_encoder = "_3"

    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        sequence, _, pooled, _ = pipeline.encode_prompt(
            captions,
            prompt_2=None,
            prompt_3=None,
            device=pipeline.text_encoder.device,
            do_classifier_free_guidance=False,
            max_sequence_length=self.max_tokens,
        )
        return {"sequence": sequence, "pooled": pooled}

    def count_tokens(self, pipeline: Any, caption: str) -> int:
        return super().count_tokens(pipeline, caption) if pipeline.tokenizer_3 else 0

    def load_text_pipeline(self, dtype: torch.dtype, device: torch.device) -> Any:
        pipeline = super().load_text_pipeline(dtype, device)
        if pipeline.text_encoder_3 is None:  # zeros stand in for T5, and the denoiser's config has their width
            pipeline.transformer = self.on_meta_device(self.denoiser)
        return pipeline

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        width, pooled = self.settings["joint_attention_dim"], self.settings["pooled_projection_dim"]
        return {"sequence": (_CLIP_TOKENS + self.max_tokens, width), "pooled": (pooled,)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        return denoiser(
            hidden_states=noisy,
            timestep=1000 * timesteps,
            encoder_hidden_states=text["sequence"],
            pooled_projections=text["pooled"],
            return_dict=False,
        )[0]

    @property
    def architecture(self) -> str:
        if not self.settings["qk_norm"]:
            return "stable-diffusion-v3-medium"
        return f"stable-diffusion-v3.5-{'medium' if self.settings['dual_attention_layers'] else 'large'}"
