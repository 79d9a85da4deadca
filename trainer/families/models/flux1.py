"""FLUX.1, dev and schnell, and Kontext, which edits a reference."""

from typing import Any, ClassVar

from numpy.typing import NDArray
from torch import Tensor

from trainer.data.references import ReferenceView
from trainer.families.base import ByToken, ImageRequest, Models, RouteLayout
from trainer.families.distilled import FewSteps
from trainer.families.flow import FlowFamily, image_positions, joined, with_references
from trainer.families.inputs import Inputs, Rows, Sizes
from trainer.families.inputs.references import PIPELINE_RESOLUTION, Reference
from trainer.families.inputs.text import Text
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import JOINT_ATTENTION, LoraLayout
from trainer.parallel.pipefusion import StageLayout
from trainer.plugins import pack, unpack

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
    stages: ClassVar[StageLayout | None] = StageLayout(
        entry=("x_embedder", "context_embedder"),
        blocks=("transformer_blocks", "single_transformer_blocks"),
        exit=("norm_out", "proj_out"),
    )
    routing = RouteLayout(("transformer_blocks", "single_transformer_blocks"), (ByToken("image_rotary_emb", 0),))
    _text_class, _lora_class = Flux1Text, Flux1Lora

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return unpack(models[self.denoiser](**self._arguments(noisy, timesteps, inputs))[0], like=noisy)

    def _arguments(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> dict[str, Any]:
        text, images = inputs["text"], with_references(noisy, inputs)
        return {
            "hidden_states": joined([*map(pack, images)], dim=1),
            "timestep": timesteps,
            "guidance": self._guidance(timesteps),
            "pooled_projections": text["pooled"],
            "encoder_hidden_states": text["sequence"],
            "txt_ids": noisy.new_zeros(text["sequence"].shape[1], 3),
            "img_ids": image_positions(images, spacing=1).float(),
            "return_dict": False,
        }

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


class KontextReference(Reference):
    counts = range(1, 2)

    def fit(self, height: int, width: int) -> ReferenceView:
        """The nearest of the pipeline's shapes, which it stretches the reference to."""
        from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

        multiple = self._latent.side_multiple
        aspect = max(width - width % multiple, 1) / max(height - height % multiple, 1)
        shape = min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda shape: abs(aspect - shape[0] / shape[1]))
        columns, rows = (side * self.resolution // PIPELINE_RESOLUTION // multiple * multiple for side in shape)
        return ReferenceView.centred(rows, columns)


class Kontext(Flux1):
    name = "flux1-kontext"
    pipeline_classes = ("FluxKontextPipeline",)
    single_file = SingleFileFormat(
        (_SIGNATURES[0]._replace(base="black-forest-labs/FLUX.1-Kontext-dev", named="kontext"),)
    )
    architecture = "flux-1-kontext-dev"
    stages = None
    _reference_class = KontextReference

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        # Or the pipeline would scale both the result and the reference to a megapixel.
        options |= {"max_area": request.height * request.width, "_auto_resize": False}
        return super().generate(pipeline, request, **options)
