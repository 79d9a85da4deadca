"""FLUX.2: dev, which reads captions with Mistral, and klein, which reads them with Qwen3."""

import re
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.families.base import ImageRequest, Models
from trainer.families.flow import FlowFamily, PatchedLatent, pack, positions, unpack
from trainer.families.inputs import Inputs, Rows, Tensors
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora import Adapter, AnyAdapter, Lora, fuse, peft_layout
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout
from trainer.families.text import Text, count_chat_tokens

_SAMPLING_STEPS = 50  # the shift depends on them too, and this is the pipeline's default
_FUSED = {"img_attn.qkv": ("to_q", "to_k", "to_v"), "txt_attn.qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}
_ORIGINAL_NAMES = {
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"attn\.to_out\.0$": "img_attn.proj",
    r"attn\.to_add_out$": "txt_attn.proj",
    r"attn\.to_qkv_mlp_proj$": "linear1",
    r"attn\.to_out$": "linear2",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"linear_in$": "0",
    r"linear_out$": "2",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_guidance_embed\.(time|guidance)(?:step)?_embedder": r"\1_in",
    r"linear_1$": "in_layer",
    r"linear_2$": "out_layer",
    r"\.linear$": ".lin",
    r"^proj_out": "final_layer.linear",
}


class Flux2Latent(PatchedLatent):
    tensor_names = ("mean",)

    def _posterior(self, vae: Any, pixels: Tensor) -> Tensors:
        # The posterior's mode, normalised for each of the four places in a patch.
        patches = nn.functional.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float(), 2)
        centre, variance = (x.float().view(-1, 1, 1) for x in (vae.bn.running_mean, vae.bn.running_var))
        normalised = (patches - centre) / (variance + vae.config.batch_norm_eps).sqrt()
        return {"mean": nn.functional.pixel_shuffle(normalised, 2)}


class Flux2Text(Text):
    @property
    def version(self) -> int:  # type: ignore[override]
        """Version 1 let the tokenizer choose the side to pad on."""
        return 2 if self._pads_left and self._components.load("tokenizer").padding_side != "left" else 1

    @property
    def _pads_left(self) -> bool:
        """Mistral's processor was published padding on the left, but transformers 5 loads it padding on the right."""
        return self._components.files.index["tokenizer"][1] == "PixtralProcessor"

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        if self._pads_left:
            pipeline.tokenizer.padding_side = "left"
        return {"sequence": pipeline.encode_prompt(captions, max_sequence_length=self.max_tokens)[0]}

    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        return len(pipeline.tokenizer.apply_chat_template(format_input([caption]), return_dict=True)["input_ids"][0])


class KleinText(Flux2Text):
    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        return count_chat_tokens(pipeline.tokenizer, caption, thinking=False)


class Flux2Lora(LoraLayout):
    targets = (*JOINT_ATTENTION, "to_qkv_mlp_proj", "to_out", "linear_in", "linear_out")

    @cached_property
    def layers(self) -> dict[str, torch.Size]:
        # The original model has this layer's halves swapped. diffusers swaps a model's, but not a LoRA's,
        # so no file could be right both there and in ComfyUI.
        return {name: shape for name, shape in super().layers.items() if name != "norm_out.linear"}

    def for_comfy(self, lora: Lora) -> Tensors:
        """The tensors with the original names and fused attention, as ComfyUI knows only some of diffusers'."""
        lora, sliced = dict(lora), dict[str, AnyAdapter]()
        for block in range(self._components.denoiser_settings["num_layers"]):
            for fused, members in _FUSED.items():
                names = [f"transformer_blocks.{block}.attn.{member}" for member in members]
                found = {name: lora.pop(name) for name in names if name in lora}
                if plain := {name: adapter for name, adapter in found.items() if isinstance(adapter, Adapter)}:
                    lora[f"transformer_blocks.{block}.{fused}"] = fuse([plain.get(name) for name in names])
                else:  # these cannot be fused, and ComfyUI does know q, k and v
                    sliced |= found
        for pattern, replacement in _ORIGINAL_NAMES.items():
            lora = {re.sub(pattern, replacement, layer): adapter for layer, adapter in lora.items()}
        return peft_layout(lora, "diffusion_model.") | super().for_comfy(sliced)


class Flux2(FlowFamily):
    name = "flux2"
    pipeline_classes = ("Flux2Pipeline",)
    single_file = SingleFileFormat((Signature({"txt_in.weight": 15360}, "black-forest-labs/FLUX.2-dev"),))
    architecture = "flux-2-dev"
    _latent_class, _text_class, _lora_class = Flux2Latent, Flux2Text, Flux2Lora

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        (batch, _, height, width), device, text = noisy.shape, noisy.device, inputs["text"]["sequence"]
        tokens = models[self.denoiser](
            hidden_states=pack(noisy),
            timestep=timesteps,
            guidance=self._guidance(timesteps),
            encoder_hidden_states=text,
            txt_ids=positions(1, 1, 1, text.shape[1], device=device).expand(batch, -1, -1),
            img_ids=positions(1, height // 2, width // 2, 1, device=device).expand(batch, -1, -1),
            return_dict=False,
        )[0]
        return unpack(tokens, like=noisy)

    def _mu(self, tokens: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        return float(compute_empirical_mu(tokens, _SAMPLING_STEPS))

    @property
    def takes_negative_prompt(self) -> bool:
        return False


class Flux2Klein(Flux2):
    name = "flux2-klein"
    pipeline_classes = ("Flux2KleinPipeline",)
    # A file's shapes do not show whether it is distilled.
    single_file = SingleFileFormat(tuple(Signature({"txt_in.weight": width}, None) for width in (7680, 12288)))
    architecture = "flux-2-klein"
    _text_class = KleinText

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        steps = request.steps or (None if self.takes_negative_prompt else 4)
        return super().generate(pipeline, request._replace(steps=steps), **options)

    @property
    def takes_negative_prompt(self) -> bool:
        return not self.files.index.get("is_distilled")
