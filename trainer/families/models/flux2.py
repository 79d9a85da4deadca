"""FLUX.2: dev, which reads captions with Mistral, and klein, which reads them with Qwen3. Both can edit."""

import math
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.data.references import ReferenceView
from trainer.families.base import ByToken, ImageRequest, Models, RouteLayout
from trainer.families.distilled import FewSteps
from trainer.families.flow import (
    FlowFamily,
    PatchedLatent,
    image_positions,
    joined,
    positions,
    with_references,
)
from trainer.families.inputs import Inputs, Rows, Tensors
from trainer.families.inputs.references import Reference
from trainer.families.inputs.text import Text, count_chat_tokens
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout
from trainer.plugins import pack, unpack

_SAMPLING_STEPS = 50  # the shift depends on them too, and this is the pipeline's default
_REFERENCE_SPACING = 10  # between the images' positions
_SHORTEST_SIDE, _LARGEST_ASPECT = 64, 8  # of a reference


class Flux2Latent(PatchedLatent):
    tensor_names = ("mean",)

    def _posterior(self, vae: Any, pixels: Tensor) -> Tensors:
        # The posterior's mode, normalised for each of the four places in a patch.
        patches = nn.functional.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float(), 2)
        centre, variance = (x.float().view(-1, 1, 1) for x in (vae.bn.running_mean, vae.bn.running_var))
        normalised = (patches - centre) / (variance + vae.config.batch_norm_eps).sqrt()
        return {"mean": nn.functional.pixel_shuffle(normalised, 2)}


class Flux2Reference(Reference):
    counts = range(11)

    def fit(self, height: int, width: int) -> ReferenceView:
        """The pipeline only ever shrinks a reference, and crops it to whole tokens."""
        scale, multiple = min(math.sqrt(self.resolution**2 / (height * width)), 1), self._latent.side_multiple
        scaled = int(height * scale), int(width * scale)
        rows, columns = (side - side % multiple for side in scaled)
        if min(rows, columns) < _SHORTEST_SIDE or max(rows / columns, columns / rows) > _LARGEST_ASPECT:
            raise ValueError(
                f"it comes to {columns} x {rows}, and FLUX.2 takes sides from {_SHORTEST_SIDE} px "
                f"and aspect ratios up to {_LARGEST_ASPECT}"
            )
        return ReferenceView.centred(rows, columns, scaled)


class Flux2Text(Text):
    @property
    def version(self) -> int:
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
    # The original has this layer's halves swapped. diffusers swaps a model's, but not a LoRA's,
    # so the ComfyUI file cannot be right both there and in diffusers.
    never_targeted = ("norm_out.linear",)

    comfy_naming = "original"


class Flux2(FlowFamily):
    name = "flux2"
    comfy_naming = "original"
    pipeline_classes = ("Flux2Pipeline",)
    single_file = SingleFileFormat((Signature({"txt_in.weight": 15360}, "black-forest-labs/FLUX.2-dev"),))
    architecture = "flux-2-dev"
    routing = RouteLayout(("transformer_blocks", "single_transformer_blocks"), (ByToken("image_rotary_emb", 0),))
    _latent_class, _text_class, _lora_class = Flux2Latent, Flux2Text, Flux2Lora
    _reference_class = Flux2Reference

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        images, text = with_references(noisy, inputs), inputs["text"]["sequence"]
        tokens = models[self.denoiser](
            hidden_states=joined([*map(pack, images)], dim=1),
            timestep=timesteps,
            guidance=self._guidance(timesteps),
            encoder_hidden_states=text,
            txt_ids=positions(1, 1, 1, text.shape[1], device=noisy.device).expand(len(noisy), -1, -1),
            img_ids=image_positions(images, _REFERENCE_SPACING, 1).expand(len(noisy), -1, -1),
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
    _few_steps = FewSteps(4, 1.0)

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        pipeline.register_to_config(is_distilled=bool(self.distilled))
        return super().generate(pipeline, request, **options)

    @property
    def takes_negative_prompt(self) -> bool:
        return not self.distilled

    @property
    def _distillation_in_configs(self) -> str | None:
        return "its model_index.json says so" if self.files.index.get("is_distilled") else None
