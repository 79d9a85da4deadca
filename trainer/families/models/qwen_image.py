"""Qwen-Image."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.families.base import ByToken, ImageRequest, Models, RouteLayout
from trainer.families.flow import FlowFamily, joined, patch_grid, with_references
from trainer.families.inputs import Inputs, Rows, Tensors
from trainer.families.inputs.clips import CausalLatent
from trainer.families.inputs.text import Text
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout
from trainer.plugins import pack, unpack


class QwenLatent(CausalLatent):
    """Qwen-Image's VAE is a video VAE, to which an image is a clip of one frame."""

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return super().decode(vae, latents.unsqueeze(2))[:, :, 0]

    def _posterior(self, vae: Any, pixels: Tensor) -> Tensors:
        return {name: clip[:, :, 0] for name, clip in super()._posterior(vae, pixels.unsqueeze(2)).items()}


class QwenText(Text):
    is_trimmed = True

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        rows, mask = pipeline.encode_prompt(captions, max_sequence_length=self.max_tokens)
        trimmed = list(rows) if mask is None else [row[kept] for row, kept in zip(rows, mask > 0, strict=True)]
        return {"sequence": trimmed}

    def _encode_unconditional(self, pipeline: Any) -> Rows:
        return self._encode(pipeline, [" "])  # the pipeline has no default, and its authors use a space

    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        templated = pipeline.prompt_template_encode.format(caption)
        return super()._count_tokens(pipeline, templated) - int(pipeline.prompt_template_encode_start_idx)


class QwenLora(LoraLayout):
    targets = (*JOINT_ATTENTION, "img_mlp.net.0.proj", "img_mlp.net.2")
    comfy_prefix = "diffusion_model."


class QwenImage(FlowFamily):
    name = "qwen-image"
    pipeline_classes = ("QwenImagePipeline",)
    single_file = SingleFileFormat((Signature({"txt_in.weight": 3584, "txt_norm.weight": 3584}, "Qwen/Qwen-Image"),))
    architecture = "qwen-image"
    routing = RouteLayout(
        ("transformer_blocks",), (ByToken("image_rotary_emb", 0, items=1), ByToken("modulate_index", 1))
    )
    _latent_class, _text_class, _lora_class = QwenLatent, QwenText, QwenLora

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        rows, images = inputs["text"]["sequence"], with_references(noisy, inputs)
        is_padded = len({len(row) for row in rows}) > 1  # without a mask, attention has faster kernels
        mask = [row.new_ones(len(row), dtype=torch.long) for row in rows]
        tokens = models[self.denoiser](
            hidden_states=joined([*map(pack, images)], dim=1),
            timestep=timesteps,
            guidance=self._guidance(timesteps),
            encoder_hidden_states=pad_sequence(rows, batch_first=True),
            encoder_hidden_states_mask=pad_sequence(mask, batch_first=True) if is_padded else None,
            img_shapes=[[(1, *patch_grid(image)) for image in images]] * len(noisy),
            return_dict=False,
        )[0]
        return unpack(tokens, like=noisy)

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        text, negative = ({"sequence": torch.stack(rows["sequence"])} for rows in (request.text, request.negative))
        stacked = request._replace(text=text, negative=negative, guidance=None)
        return super().generate(pipeline, stacked, true_cfg_scale=request.guidance, **options)

    def is_unused(self, name: str) -> bool:
        last = f"transformer_blocks.{self._settings['num_layers'] - 1}"
        return f"{name}.".startswith((f"{last}.attn.to_add_out.", f"{last}.txt_mlp."))
