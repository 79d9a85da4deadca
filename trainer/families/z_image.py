"""Z-Image and Z-Image-Turbo."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.base import ATTENTION, Tensors, Text
from trainer.families.flow import FlowFamily, count_chat_tokens
from trainer.families.loading.single_file import Signature
from trainer.families.lora import Lora, peft_layout


class ZImage(FlowFamily):
    name = "z-image"
    pipeline_class = "ZImagePipeline"
    lora_targets = (*ATTENTION, "w1", "w2", "w3")
    signatures = (Signature({"cap_embedder.1.weight": 2560}, None),)  # Turbo has another shift
    trims_text = True
    architecture = "z-image"

    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        copy = list(captions)  # the pipeline overwrites it with templated text
        rows, _ = pipeline.encode_prompt(copy, do_classifier_free_guidance=False, max_sequence_length=self.max_tokens)
        return {"sequence": rows}

    def count_tokens(self, pipeline: Any, caption: str) -> int:
        return count_chat_tokens(pipeline.tokenizer, caption, thinking=True)

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self.settings["cap_feat_dim"])}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        # Its time runs from the noise to the image, so its velocity has the other sign too.
        frames = denoiser(list(noisy.unsqueeze(2)), 1 - timesteps, text["sequence"], return_dict=False)[0]
        return -torch.stack(frames).squeeze(2)

    def comfy_layout(self, lora: Lora) -> Tensors:
        return peft_layout(lora, "diffusion_model.")
