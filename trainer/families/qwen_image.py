"""Qwen-Image."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.families.base import JOINT_ATTENTION, Tensors, Text
from trainer.families.flow import FlowFamily, pack, unpack
from trainer.families.loading.components import settings_of
from trainer.families.loading.single_file import Signature
from trainer.families.lora import Lora, peft_layout


class QwenImage(FlowFamily):
    name = "qwen-image"
    pipeline_class = "QwenImagePipeline"
    lora_targets = (*JOINT_ATTENTION, "img_mlp.net.0.proj", "img_mlp.net.2")
    signatures = (Signature({"txt_in.weight": 3584, "txt_norm.weight": 3584}, "Qwen/Qwen-Image"),)
    vae_memory_format = torch.preserve_format  # a video VAE, with kernels of both ranks
    trims_text = True
    architecture = "qwen-image"

    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        rows, mask = pipeline.encode_prompt(captions, max_sequence_length=self.max_tokens)
        return {
            "sequence": list(rows) if mask is None else [row[kept] for row, kept in zip(rows, mask > 0, strict=True)]
        }

    def encode_unconditional(self, pipeline: Any) -> Text:
        return self.encode_text(pipeline, [" "])  # the pipeline has no default, and its authors use a space

    def count_tokens(self, pipeline: Any, caption: str) -> int:
        templated = pipeline.prompt_template_encode.format(caption)
        return super().count_tokens(pipeline, templated) - int(pipeline.prompt_template_encode_start_idx)

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self.settings["joint_attention_dim"])}

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensors:
        return {name: film[:, :, 0] for name, film in super().encode_images(vae, pixels.unsqueeze(2)).items()}

    def tile(self, vae: Any, side: int) -> None:
        vae.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)

    def _latent_statistics(self, vae: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device).view(2, -1, 1, 1, 1)
        return mean, std

    @property
    def downscale(self) -> int:
        return int(2 ** len(settings_of(self.files, "vae")["temperal_downsample"]))

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        rows, (batch, _, height, width) = text["sequence"], noisy.shape
        is_padded = len({len(row) for row in rows}) > 1  # without a mask, attention has faster kernels
        mask = [row.new_ones(len(row), dtype=torch.long) for row in rows]
        tokens = denoiser(
            hidden_states=pack(noisy),
            timestep=timesteps,
            guidance=self._guidance(timesteps),
            encoder_hidden_states=pad_sequence(rows, batch_first=True),
            encoder_hidden_states_mask=pad_sequence(mask, batch_first=True) if is_padded else None,
            img_shapes=[[(1, height // 2, width // 2)]] * batch,
            return_dict=False,
        )[0]
        return unpack(tokens, like=noisy)

    @property
    def unused_layers(self) -> tuple[str, ...]:
        last = f"transformer_blocks.{self.settings['num_layers'] - 1}"
        return f"{last}.attn.to_add_out", f"{last}.txt_mlp"

    def comfy_layout(self, lora: Lora) -> Tensors:
        return peft_layout(lora, "diffusion_model.")

    def sampling_arguments(self, text: Text, negative: Text, steps: int | None, guidance: float | None) -> dict:
        arguments = super().sampling_arguments(self._stacked(text), self._stacked(negative), steps, None)
        return arguments | ({} if guidance is None else {"true_cfg_scale": guidance})

    @staticmethod
    def _stacked(text: Text) -> Text:
        return {"sequence": torch.stack(text["sequence"])}
