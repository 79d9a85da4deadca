"""FLUX.1, dev and schnell."""

from typing import Any

from torch import Tensor, nn

from trainer.families.base import JOINT_ATTENTION, Text
from trainer.families.flow import FlowFamily, pack, positions, unpack
from trainer.families.loading.single_file import Signature


class Flux1(FlowFamily):
    name = "flux1"
    pipeline_class = "FluxPipeline"
    lora_targets = (*JOINT_ATTENTION, "net.0.proj", "net.2", "proj_mlp", "single_transformer_blocks.*.proj_out")
    signatures = (
        Signature(
            {"vector_in.in_layer.weight": 768, "guidance_in.in_layer.weight": 256}, "black-forest-labs/FLUX.1-dev"
        ),
        Signature({"vector_in.in_layer.weight": 768}, "black-forest-labs/FLUX.1-schnell"),
    )
    main_text_encoder = "_2"

    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        sequence, pooled, _ = pipeline.encode_prompt(captions, max_sequence_length=self.max_tokens)
        return {"sequence": sequence, "pooled": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        width, pooled = self.settings["joint_attention_dim"], self.settings["pooled_projection_dim"]
        return {"sequence": (self.max_tokens, width), "pooled": (pooled,)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        tokens = denoiser(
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
        return "flux-1-dev" if self.embeds_guidance else "flux-1-schnell"

    @property
    def takes_negative_prompt(self) -> bool:
        return False

    def sampling_arguments(self, text: Text, negative: Text, steps: int | None, guidance: float | None) -> dict:
        return super().sampling_arguments(text, negative, steps or (None if self.embeds_guidance else 4), guidance)
