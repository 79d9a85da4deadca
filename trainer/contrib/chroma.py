"""Chroma. It sees a caption and one token of padding, as in ComfyUI.

diffusers' pipeline means to do the same, but its mask is a float, and so hides nothing.
"""

from typing import Any

import torch
from diffusers import ChromaPipeline
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from trainer.plugins import Batch, Family, Request, pack, unpack


class Chroma(Family):
    name = "chroma"
    pipeline = ChromaPipeline
    trims_text = True
    lora_targets = (
        *Family.lora_targets,
        "add_q_proj",
        "add_k_proj",
        "add_v_proj",
        "to_add_out",
        "net.0.proj",
        "net.2",
        "proj_mlp",
        "single_transformer_blocks.*.proj_out",
    )
    comfy_prefix = "transformer."
    _mask_hooks: tuple[RemovableHandle, ...] = ()

    def encode_text(self, pipeline: Any, caption: str) -> dict[str, Tensor]:
        states, _, mask, *_ = pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.max_tokens
        )
        return {"sequence": states[mask > 0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self.config["joint_attention_dim"])}

    def predict(self, transformer: Any, batch: Batch) -> Tensor:
        captions = batch.text["sequence"]
        text = pad_sequence(captions, batch_first=True)
        image = pack(batch.noisy)
        mask = None  # without one, attention has faster kernels
        if len({len(caption) for caption in captions}) > 1:
            text_mask = pad_sequence([_full_mask(caption) for caption in captions], batch_first=True)
            mask = nn.functional.pad(text_mask, (0, image.shape[1]), value=True)
        self._pass_mask_to(transformer.single_transformer_blocks, mask)

        height, width = batch.noisy.shape[2:]
        axes = [torch.arange(length, device=image.device) for length in (1, height // 2, width // 2)]
        (tokens,) = transformer(
            hidden_states=image,
            encoder_hidden_states=text,
            timestep=batch.sigmas,
            img_ids=torch.cartesian_prod(*axes).float(),
            txt_ids=image.new_zeros(text.shape[1], 3),
            attention_mask=mask,
            return_dict=False,
        )
        return unpack(tokens, like=batch.noisy)

    def generate(self, pipeline: Any, request: Request) -> NDArray:
        text = request.text["sequence"]
        negative = request.negative["sequence"]
        return pipeline(
            prompt_embeds=text,
            prompt_attention_mask=_full_mask(text[0])[None],
            negative_prompt_embeds=negative,
            negative_prompt_attention_mask=_full_mask(negative[0])[None],
            **request.options,
        ).images

    def _pass_mask_to(self, blocks: nn.ModuleList, mask: Tensor | None) -> None:
        """Give these blocks the mask through hooks, since diffusers leaves it out when it checkpoints them.

        The hooks stay until the next call, because the backward pass runs the blocks again.
        """

        def add_mask(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return args, {"attention_mask": mask} | kwargs

        for hook in self._mask_hooks:
            hook.remove()
        self._mask_hooks = tuple(block.register_forward_pre_hook(add_mask, with_kwargs=True) for block in blocks)


def _full_mask(caption: Tensor) -> Tensor:
    """A mask that is True for each token of an encoded caption."""
    return caption.new_ones(len(caption), dtype=torch.bool)
