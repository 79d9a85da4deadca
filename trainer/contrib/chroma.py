"""Chroma. It sees a caption and one token of padding, as in ComfyUI.

diffusers' pipeline means to do the same, but its mask is a float, and so hides nothing.
"""

from functools import partial
from typing import Any

import torch
from diffusers import ChromaPipeline
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from trainer.plugins import Batch, Family, Request, pack, unpack


class Chroma(Family):
    name, pipeline = "chroma", ChromaPipeline
    trims_text = True
    lora_targets = (
        *("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        *("net.0.proj", "net.2", "proj_mlp", "single_transformer_blocks.*.proj_out"),
    )
    comfy_prefix = "transformer."
    _hooks: tuple[RemovableHandle, ...] = ()

    def encode_text(self, pipeline: Any, caption: str) -> dict[str, Tensor]:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.max_tokens}
        states, _, mask, *_ = pipeline.encode_prompt(caption, **options)
        return {"sequence": states[mask > 0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self.config["joint_attention_dim"])}

    def predict(self, transformer: Any, batch: Batch) -> Tensor:
        rows, noisy, mask = batch.text["sequence"], batch.noisy, None
        text, image = pad_sequence(rows, batch_first=True), pack(noisy)
        if len({len(row) for row in rows}) > 1:
            mask = nn.functional.pad(pad_sequence(list(map(_all_of, rows)), True), (0, image.shape[1]), value=True)
        self._remind_of(mask, transformer.single_transformer_blocks)
        axes = (torch.arange(length, device=noisy.device) for length in (1, noisy.shape[2] // 2, noisy.shape[3] // 2))
        (tokens,) = transformer(
            hidden_states=image,
            encoder_hidden_states=text,
            timestep=batch.sigmas,
            img_ids=torch.cartesian_prod(*axes).float(),
            txt_ids=noisy.new_zeros(text.shape[1], 3),
            attention_mask=mask,
            return_dict=False,
        )
        return unpack(tokens, like=noisy)

    def generate(self, pipeline: Any, request: Request) -> NDArray:
        text, negative = request.text["sequence"], request.negative["sequence"]
        masks = {"prompt_attention_mask": text, "negative_prompt_attention_mask": negative}
        masks = {name: _all_of(rows[0])[None] for name, rows in masks.items()}
        return pipeline(prompt_embeds=text, negative_prompt_embeds=negative, **masks, **request.options).images

    def _remind_of(self, mask: Tensor | None, blocks: nn.ModuleList) -> None:
        """diffusers gives these blocks no mask when it checkpoints them. The hooks stay for the backward pass."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = tuple(block.register_forward_pre_hook(partial(_with, mask), with_kwargs=True) for block in blocks)


def _with(mask: Tensor | None, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return args, {"attention_mask": mask} | kwargs


def _all_of(row: Tensor) -> Tensor:
    return row.new_ones(len(row), dtype=torch.bool)
