"""Anima, which diffusers has only as a modular pipeline. Its text conditioner stays frozen, and so can be cached."""

from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AnimaModularPipeline, ClassifierFreeGuidance
from diffusers.models.transformers import transformer_cosmos
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep
from diffusers.modular_pipelines.anima.modular_blocks_anima import AnimaCoreDenoiseStep, AnimaDecodeStep
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.plugins import Batch, Family, Request

# The transformer would need torchvision, only to resize a mask of zeros. Where that is missing, this stands in for it.
_RESIZING = SimpleNamespace(resize=lambda mask, size, interpolation: nn.functional.interpolate(mask, size))
vars(transformer_cosmos).setdefault(
    "transforms", SimpleNamespace(functional=_RESIZING, InterpolationMode=SimpleNamespace(NEAREST=None))
)

_POSITIONS = 4096  # along one side, of 16 px each
_ORIGINAL_NAMES = {
    "transformer_blocks": "blocks",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "output_proj",
    "to_q": "q_proj",
    "to_k": "k_proj",
    "to_v": "v_proj",
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    "norm1.linear_": "adaln_modulation_self_attn.",
    "norm2.linear_": "adaln_modulation_cross_attn.",
    "norm3.linear_": "adaln_modulation_mlp.",
    "norm_out.linear_": "final_layer.adaln_modulation.",
    "proj_out": "final_layer.linear",
    "time_embed.t_embedder": "t_embedder.1",
    "patch_embed.proj": "x_embedder.proj.1",
}


def _extend_rotary_table(transformer: Any) -> None:
    """Let the transformer take any size, as in ComfyUI. diffusers' table of positions ends at a side of 2048 px."""
    transformer.rope.max_size = [_POSITIONS] * 3


class Anima(Family):
    name = "anima"
    pipeline = AnimaModularPipeline
    lora_targets = (*Family.lora_targets, "ff.net.0.proj", "ff.net.2")
    comfy_prefix = "diffusion_model."

    def encode_text(self, pipeline: Any, caption: str) -> dict[str, Tensor]:
        encoded = AnimaTextEncoderStep.encode_prompt(
            pipeline, caption, prepare_unconditional_embeds=False, max_sequence_length=self.max_tokens
        )
        conditioned = pipeline.text_conditioner(
            encoded["qwen_prompt_embeds"],
            encoded["t5_input_ids"],
            encoded["t5_attention_mask"],
            encoded["qwen_attention_mask"],
        )
        return {"sequence": conditioned[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sequence": (512, self.config["text_embed_dim"])}  # the conditioner pads to that, and nothing masks it

    def predict(self, transformer: Any, batch: Batch) -> Tensor:
        _extend_rotary_table(transformer)
        (clips,) = transformer(
            hidden_states=batch.noisy[:, :, None],
            timestep=batch.sigmas,
            encoder_hidden_states=torch.stack(batch.text["sequence"]),
            padding_mask=batch.noisy.new_zeros(1, 1, *batch.noisy.shape[2:]),
            return_dict=False,
        )
        return clips[:, :, 0]

    def generate(self, pipeline: Any, request: Request) -> NDArray:
        _extend_rotary_table(pipeline.transformer)
        # The prompts are encoded already, so a pipeline is built from only the stock steps that follow.
        steps = dict(AnimaCoreDenoiseStep().sub_blocks, decode=AnimaDecodeStep())
        del steps["text_conditioning"]
        sampler = SequentialPipelineBlocks.from_blocks_dict(steps).init_pipeline()
        sampler.update_components(transformer=pipeline.transformer, vae=pipeline.vae, scheduler=pipeline.scheduler)
        sampler.set_progress_bar_config(disable=True)
        options = dict(request.options)
        if "guidance_scale" in options:
            sampler.update_components(guider=ClassifierFreeGuidance(options.pop("guidance_scale")))
        return sampler(
            prompt_embeds=request.text["sequence"],
            negative_prompt_embeds=request.negative["sequence"],
            output="images",
            **options,
        )

    def original_name(self, name: str) -> str:
        for in_diffusers, original in _ORIGINAL_NAMES.items():
            name = name.replace(in_diffusers, original)
        return name
