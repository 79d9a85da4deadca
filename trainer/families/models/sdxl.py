"""Stable Diffusion XL (Podell et al. 2023)."""

from typing import Any

import torch
from torch import Tensor

from trainer.families.inputs import Inputs, Rows, Sizes
from trainer.families.inputs.latents import VaeLatent
from trainer.families.loading import ldm
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.models.sd import SD, UNET_CHANNELS, ClipText, SDLora

_SIGNATURE = Signature({"label_emb.0.0.weight": 2816}, "stabilityai/stable-diffusion-xl-base-1.0", UNET_CHANNELS)


class SDXLLatent(VaeLatent):
    def _statistics(self, vae: Any) -> tuple[Tensor | float, Tensor | float]:
        config = vae.config
        if config.latents_mean is None or config.latents_std is None:
            return super()._statistics(vae)
        mean, std = torch.tensor([config.latents_mean, config.latents_std], device=vae.device).view(2, -1, 1, 1)
        return mean, std / config.scaling_factor


class SDXLText(ClipText):
    takes_clip_skip = False

    def _encode_part(self, pipeline: Any, captions: list[str]) -> Rows:
        sequence, _, pooled, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False)
        return {"sequence": sequence, "pooled": pooled}

    def _encode_unconditional(self, pipeline: Any) -> Rows:
        # Zeros or the encoded empty string, as the checkpoint's `force_zeros_for_empty_prompt` says.
        _, sequence, _, pooled = pipeline.encode_prompt([""], do_classifier_free_guidance=True)
        return self._joined([{"sequence": sequence, "pooled": pooled}] * len(self._split(pipeline, "")))

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        unet = self._components.denoiser_settings
        pooled = unet["projection_class_embeddings_input_dim"] - 6 * unet["addition_time_embed_dim"]
        return super().shapes(sizes) | {"pooled": (pooled,)}


class SDXLLora(SDLora):
    @property
    def metadata(self) -> dict[str, str]:
        return {"ss_base_model_version": "sdxl_base_v1-0"}


class SDXL(SD):
    name = "sdxl"
    pipeline_classes = ("StableDiffusionXLPipeline",)
    single_file = SingleFileFormat((_SIGNATURE,), ldm.sdxl_layout)
    architecture = "stable-diffusion-xl-v1-base"
    _latent_class, _text_class, _lora_class = SDXLLatent, SDXLText, SDXLLora

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        # Original size, crop and target size (sec. 2.2), in fp32 because bf16 cannot hold a size such as 1283.
        time_ids = inputs["view"]["geometry"][:, :6].to(torch.float32)
        conditions = {"text_embeds": inputs["text"]["pooled"], "time_ids": time_ids}
        return super()._arguments(inputs) | {"added_cond_kwargs": conditions}
