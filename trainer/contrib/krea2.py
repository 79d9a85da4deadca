"""Krea 2."""

from typing import Any

import torch
from diffusers import Krea2Pipeline
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.plugins import Batch, Family, Request, pack, unpack


class Krea2(Family):
    name, pipeline = "krea2", Krea2Pipeline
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
        rows, noisy = batch.text["sequence"], batch.noisy
        (text, mask), grid = _padded(rows), (side // 2 for side in noisy.shape[2:])
        is_padded = len({len(row) for row in rows}) > 1  # without a mask, attention has faster kernels
        (tokens,) = transformer(
            hidden_states=pack(noisy),
            encoder_hidden_states=text,
            timestep=batch.sigmas,
            position_ids=Krea2Pipeline.prepare_position_ids(text.shape[1], *grid, noisy.device),
            encoder_attention_mask=mask if is_padded else None,
            return_dict=False,
        )
        return unpack(tokens, like=noisy)

    def generate(self, pipeline: Any, request: Request) -> NDArray:
        texts, masks = _padded([request.text["sequence"][0], request.negative["sequence"][0]])  # to share positions
        own = {"prompt_embeds": texts[:1], "prompt_embeds_mask": masks[:1]}
        negative = {"negative_prompt_embeds": texts[1:], "negative_prompt_embeds_mask": masks[1:]}
        return pipeline(**own, **negative, **request.options).images


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)
