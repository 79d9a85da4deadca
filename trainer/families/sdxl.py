"""Stable Diffusion XL (Podell et al. 2023)."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.base import Family, Tensors


class SDXL(Family):
    name = "sdxl"
    pipeline_class = "StableDiffusionXLPipeline"

    def encode_text(self, pipeline: Any, captions: list[str]) -> Tensors:
        sequence, _, pooled, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False)
        return {"sequence": sequence, "pooled": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        unet = self.files.config("unet")
        pooled = unet["projection_class_embeddings_input_dim"] - 6 * unet["addition_time_embed_dim"]
        return {"sequence": (77, unet["cross_attention_dim"]), "pooled": (pooled,)}

    def encode_unconditional(self, pipeline: Any) -> Tensors:
        # Zeros or the encoded empty string, as the checkpoint's `force_zeros_for_empty_prompt` says.
        _, sequence, _, pooled = pipeline.encode_prompt([""], do_classifier_free_guidance=True)
        return {"sequence": sequence, "pooled": pooled}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Tensors, views: Tensor) -> Tensor:
        # Original size, crop and target size (sec. 2.2), in fp32 because bf16 cannot hold a size such as 1283.
        conditions = {"text_embeds": text["pooled"], "time_ids": views[:, :6].to(torch.float32)}
        return denoiser(
            noisy, timesteps, encoder_hidden_states=text["sequence"], added_cond_kwargs=conditions, return_dict=False
        )[0]
