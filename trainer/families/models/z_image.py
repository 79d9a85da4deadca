"""Z-Image and Z-Image-Turbo."""

from typing import Any

import torch
from torch import Tensor

from trainer.families.base import ByToken, Models, RouteLayout
from trainer.families.distilled import FewSteps
from trainer.families.flow import FlowFamily
from trainer.families.inputs import Inputs, Rows
from trainer.families.inputs.text import Text, count_chat_tokens
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import ATTENTION, LoraLayout

_TURBO_SHIFT = 3
_TURBO_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"


class ZImageText(Text):
    width_key = "cap_feat_dim"
    is_trimmed = True

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        copy = list(captions)  # the pipeline overwrites it with templated text
        rows, _ = pipeline.encode_prompt(copy, do_classifier_free_guidance=False, max_sequence_length=self.max_tokens)
        return {"sequence": rows}

    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        return count_chat_tokens(pipeline.tokenizer, caption, thinking=True)


class ZImageLora(LoraLayout):
    targets = (*ATTENTION, "w1", "w2", "w3")
    comfy_prefix = "diffusion_model."


class ZImage(FlowFamily):
    name = "z-image"
    pipeline_classes = ("ZImagePipeline",)
    single_file = SingleFileFormat((Signature({"cap_embedder.1.weight": 2560}, None),))  # Turbo has another shift
    architecture = "z-image"
    schedulers = FlowFamily.schedulers[:2]  # UniPC cannot take this pipeline's list of sigmas
    routing = RouteLayout(("layers",), (ByToken("attn_mask", 1), ByToken("freqs_cis", 1)), is_text_first=False)
    _text_class, _lora_class = ZImageText, ZImageLora
    _few_steps = FewSteps(8, 0.0, training_adapter=_TURBO_ADAPTER)  # this pipeline guides at any scale above 0

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        # Its time runs from the noise to the image, so its velocity has the other sign too.
        latents, text = list(noisy.unsqueeze(2)), inputs["text"]["sequence"]
        return -torch.stack(models[self.denoiser](latents, 1 - timesteps, text, return_dict=False)[0]).squeeze(2)

    @property
    def _distillation_in_configs(self) -> str | None:
        is_turbo = self._scheduler.shift == _TURBO_SHIFT and not self._scheduler.use_dynamic_shifting
        return f"its scheduler has Z-Image-Turbo's shift of {_TURBO_SHIFT}" if is_turbo else None
