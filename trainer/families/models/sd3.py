"""Stable Diffusion 3 and 3.5 (Esser et al. 2024)."""

from typing import Any

import torch
from torch import Tensor

from trainer.families.base import Models, RouteLayout
from trainer.families.distilled import FewSteps
from trainer.families.flow import FlowFamily
from trainer.families.inputs import Inputs, Rows, Sizes
from trainer.families.inputs.text import Text, execution_device
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout

_CLIP_TOKENS = 77
_FIRST_BLOCK = "joint_blocks.0.x_block"
_SIGNATURES = (
    Signature({f"{_FIRST_BLOCK}.attn.qkv.weight": 2432}, "stabilityai/stable-diffusion-3.5-large"),
    Signature({f"{_FIRST_BLOCK}.attn2.qkv.weight": 1536}, "stabilityai/stable-diffusion-3.5-medium"),
    Signature({f"{_FIRST_BLOCK}.attn.qkv.weight": 1536}, "stabilityai/stable-diffusion-3-medium-diffusers"),
)


class SD3Text(Text):
    default_tokens = 256
    main_suffix = "_3"

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        sequence, _, pooled, _ = pipeline.encode_prompt(
            captions,
            prompt_2=None,
            prompt_3=None,
            device=execution_device(pipeline.text_encoder),
            do_classifier_free_guidance=False,
            max_sequence_length=self.max_tokens,
        )
        return {"sequence": sequence, "pooled": pooled}

    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        return super()._count_tokens(pipeline, caption) if pipeline.tokenizer_3 else 0

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        pipeline = super().load(dtype, device)
        if pipeline.text_encoder_3 is None:  # zeros stand in for T5, and the denoiser's config has their width
            pipeline.transformer = self._components.on_meta_device("transformer")
        return pipeline

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        settings = self._components.denoiser_settings
        width, pooled = settings["joint_attention_dim"], settings["pooled_projection_dim"]
        return {"sequence": (_CLIP_TOKENS + self.max_tokens, width), "pooled": (pooled,)}


class SD3Lora(LoraLayout):
    targets = JOINT_ATTENTION


class SD3(FlowFamily):
    name = "sd3"
    pipeline_classes = ("StableDiffusion3Pipeline",)
    single_file = SingleFileFormat(_SIGNATURES)
    routing = RouteLayout(("transformer_blocks",))
    _text_class, _lora_class = SD3Text, SD3Lora
    _few_steps = FewSteps(4, 1.0)

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return models[self.denoiser](
            hidden_states=noisy,
            timestep=1000 * timesteps,
            encoder_hidden_states=inputs["text"]["sequence"],
            pooled_projections=inputs["text"]["pooled"],
            return_dict=False,
        )[0]

    @property
    def architecture(self) -> str:
        if not self._settings["qk_norm"]:
            return "stable-diffusion-v3-medium"
        return f"stable-diffusion-v3.5-{'medium' if self._settings['dual_attention_layers'] else 'large'}"
