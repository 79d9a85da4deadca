"""Krea 2."""

from typing import Any

import torch
from diffusers import Krea2Pipeline
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.plugins import Batch, Family, Request, pack, unpack


class Krea2(Family):
    name = "krea2"
    pipeline = Krea2Pipeline
    trims_text = True
    unguided = 0.0
    lora_targets = ("transformer_blocks.*.attn.to_*[qkve0]", "transformer_blocks.*.ff.*")
    comfy_prefix = "transformer."

    def encode_text(self, pipeline: Any, caption: str) -> dict[str, Tensor]:
        states, mask = pipeline.encode_prompt(caption, max_sequence_length=self.max_tokens)
        return {"sequence": states[mask]}  # the padding lies between the caption and the template's end

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self.config["num_text_layers"], self.config["text_hidden_dim"])}

    def predict(self, transformer: Any, batch: Batch) -> Tensor:
        captions = batch.text["sequence"]
        text, mask = _pad(captions)
        is_padded = len({len(caption) for caption in captions}) > 1  # without a mask, attention has faster kernels
        height, width = batch.noisy.shape[2:]
        positions = Krea2Pipeline.prepare_position_ids(text.shape[1], height // 2, width // 2, batch.noisy.device)
        (tokens,) = transformer(
            hidden_states=pack(batch.noisy),
            encoder_hidden_states=text,
            timestep=batch.sigmas,
            position_ids=positions,
            encoder_attention_mask=mask if is_padded else None,
            return_dict=False,
        )
        return unpack(tokens, like=batch.noisy)

    def generate(self, pipeline: Any, request: Request) -> NDArray:
        # The pipeline gives both prompts the same positions, so they must be equally long.
        texts, masks = _pad([request.text["sequence"][0], request.negative["sequence"][0]])
        return pipeline(
            prompt_embeds=texts[:1],
            prompt_embeds_mask=masks[:1],
            negative_prompt_embeds=texts[1:],
            negative_prompt_embeds_mask=masks[1:],
            **request.options,
        ).images


def _pad(captions: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad encoded captions to one length. Return them stacked, and a mask that is False for the padding."""
    masks = [caption.new_ones(len(caption), dtype=torch.bool) for caption in captions]
    return pad_sequence(captions, batch_first=True), pad_sequence(masks, batch_first=True)
