"""Stable Diffusion XL (Podell et al. 2023)."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.base import Tensors, Text
from trainer.families.loading import ldm
from trainer.families.loading.single_file import Signature
from trainer.families.sd import SD


class SDXL(SD):
    name = "sdxl"
    pipeline_class = "StableDiffusionXLPipeline"
    signatures = (Signature({"label_emb.0.0.weight": 2816}, "stabilityai/stable-diffusion-xl-base-1.0"),)
    architecture = "stable-diffusion-xl-v1-base"
    takes_clip_skip = False

    def _encode_part(self, pipeline: Any, captions: list[str]) -> Text:
        sequence, _, pooled, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False)
        return {"sequence": sequence, "pooled": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        pooled = self.settings["projection_class_embeddings_input_dim"] - 6 * self.settings["addition_time_embed_dim"]
        return super().text_shapes() | {"pooled": (pooled,)}

    def encode_unconditional(self, pipeline: Any) -> Text:
        # Zeros or the encoded empty string, as the checkpoint's `force_zeros_for_empty_prompt` says.
        _, sequence, _, pooled = pipeline.encode_prompt([""], do_classifier_free_guidance=True)
        return self._joined([{"sequence": sequence, "pooled": pooled}] * len(self._split(pipeline, "")))

    def _latent_statistics(self, vae: Any, device: torch.device) -> tuple[Tensor | float, Tensor | float]:
        config = vae.config
        if config.latents_mean is None or config.latents_std is None:
            return super()._latent_statistics(vae, device)
        mean, std = torch.tensor([config.latents_mean, config.latents_std], device=device).view(2, -1, 1, 1)
        return mean, std / config.scaling_factor

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        # Original size, crop and target size (sec. 2.2), in fp32 because bf16 cannot hold a size such as 1283.
        conditions = {"text_embeds": text["pooled"], "time_ids": views[:, :6].to(torch.float32)}
        return denoiser(
            noisy, timesteps, encoder_hidden_states=text["sequence"], added_cond_kwargs=conditions, return_dict=False
        )[0]

    @property
    def lora_metadata(self) -> dict[str, str]:
        return {"ss_base_model_version": "sdxl_base_v1-0"}

    def single_file_layout(self, component: str, weights: Tensors) -> Tensors:
        if component == "text_encoder":
            return ldm.clip_layout(weights, "conditioner.embedders.0.transformer.")
        if component == "text_encoder_2":
            return ldm.open_clip_layout(weights, "conditioner.embedders.1.model.")
        return super().single_file_layout(component, weights)
