"""FLUX.1, dev and schnell."""

from typing import Any

from torch import Tensor

from trainer.families.base import Models
from trainer.families.distilled import FewSteps
from trainer.families.flow import FlowFamily, pack, positions, unpack
from trainer.families.inputs import Inputs, Rows, Sizes
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout
from trainer.families.text import Text

_POOLED = {"vector_in.in_layer.weight": 768}
_CHANNELS, _DEPTHS = {"img_in.weight": 64}, {"double_blocks": 19, "single_blocks": 38}
_SIGNATURES = (
    Signature(_POOLED | {"guidance_in.in_layer.weight": 256}, "black-forest-labs/FLUX.1-dev", _CHANNELS, _DEPTHS),
    Signature(_POOLED, "black-forest-labs/FLUX.1-schnell", _CHANNELS, _DEPTHS),
)


class Flux1Text(Text):
    main_suffix = "_2"

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        sequence, pooled, _ = pipeline.encode_prompt(captions, max_sequence_length=self.max_tokens)
        return {"sequence": sequence, "pooled": pooled}

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return super().shapes(sizes) | {"pooled": (self._components.denoiser_settings["pooled_projection_dim"],)}


class Flux1Lora(LoraLayout):
    targets = (*JOINT_ATTENTION, "net.0.proj", "net.2", "proj_mlp", "single_transformer_blocks.*.proj_out")


class Flux1(FlowFamily):
    name = "flux1"
    pipeline_classes = ("FluxPipeline",)
    single_file = SingleFileFormat(_SIGNATURES)
    takes_negative_prompt = False
    _text_class, _lora_class = Flux1Text, Flux1Lora

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text = inputs["text"]
        tokens = models[self.denoiser](
            hidden_states=pack(noisy),
            timestep=timesteps,
            guidance=self._guidance(timesteps),
            pooled_projections=text["pooled"],
            encoder_hidden_states=text["sequence"],
            txt_ids=noisy.new_zeros(text["sequence"].shape[1], 3),
            img_ids=positions(1, noisy.shape[2] // 2, noisy.shape[3] // 2, device=noisy.device).float(),
            return_dict=False,
        )[0]
        return unpack(tokens, like=noisy)

    @property
    def architecture(self) -> str:
        return "flux-1-dev" if self._embeds_guidance else "flux-1-schnell"

    @property
    def _few_steps(self) -> FewSteps:
        schnell = FewSteps(4, None, training_adapter="ostris/FLUX.1-schnell-training-adapter")
        return super()._few_steps if self._embeds_guidance else schnell

    @property
    def _distillation_in_configs(self) -> str | None:
        return None if self._embeds_guidance else "it takes no guidance, like FLUX.1-schnell"
