"""Wan 2.1 and 2.2: text-to-video and image-to-video, with one denoiser or two experts."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.base.extras import import_extra
from trainer.config.schema import Config, Precision, TimestepsConfig
from trainer.families.base import ByToken, ImageRequest, Models, RouteLayout
from trainer.families.flow import FlowFamily
from trainer.families.inputs import Input, Inputs, Rows
from trainer.families.inputs.clips import (
    FRAMES_IN_A_LATENT,
    ClipFormat,
    ClipLatent,
    ClipMask,
    ContinuationMask,
    FirstFrame,
    FirstFrameEmbedding,
    PaddedFirstFrame,
)
from trainer.families.inputs.references import Condition
from trainer.families.inputs.text import Text
from trainer.families.loading.files import OTHER_EXPERT, ModelFiles
from trainer.families.loading.single_file import Signature, SingleFileFormat
from trainer.families.lora_layout import ATTENTION, LoraLayout
from trainer.families.noise import NoiseProcess, Truncated

_TIMESTEPS = 1000
_CONVERTERS_SHIFT = 3.0  # diffusers' conversion script gives it to Wan 2.1 and to 2.2's experts alike
_NOISE_LEVEL = r"(?<![a-z])(high|low)[-_ ]?noise"
_EXPERT = rf"{_NOISE_LEVEL}|(?:2[._]?2|a14b).*(?<![a-z])(high|low)(?![a-z])"
_OF_14B = ClipFormat(16, (1, 17, 33, 49, 65, 81))
_OF_5B = ClipFormat(24, (1, 25, 49, 73, 97, 121))


def expert_in_name(files: ModelFiles) -> str | None:
    """The expert that a single file or its metadata is named as. No weight tells the two apart."""
    match = files.single_file and re.search(_EXPERT, files.single_file.names)
    return match[1] or match[2] if match else None


def _signature(model: str, width: int, channels: int, named: str = "", *, has_clip: bool = False) -> Signature:
    widths = {"text_embedding.0.weight": 4096, "head.head.weight": width}
    widths |= {"img_emb.proj.1.weight": 1280} if has_clip else {}
    return Signature(widths, f"Wan-AI/Wan{model}-Diffusers", {"patch_embedding.weight": channels}, named=named)


class WanLatent(ClipLatent):
    @property
    def native_resolution(self) -> int:
        """About the area of 832 x 480, or for the 5B model's VAE of 1280 x 704."""
        return 960 if self.downscale == 16 else 640


class WanText(Text):
    width_key = "text_dim"

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        import_extra("ftfy", "video", "Encoding Wan's captions")  # without it, the pipeline would clean them otherwise
        return super().load(dtype, device, tile)

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.max_tokens}
        return {"sequence": pipeline.encode_prompt(captions, **options)[0]}

    def _published_precision(self) -> Precision:
        """Wan's makers publish and run the encoder in bf16. Wan 2.1's config says float32 only since its conversion."""
        return "bf16"


class WanLora(LoraLayout):
    targets = (*ATTENTION, "add_k_proj", "add_v_proj", "ffn.net.0.proj", "ffn.net.2")
    comfy_prefix = "diffusion_model."

    @property
    def metadata(self) -> dict[str, str]:
        return {"expert": expert} if (expert := self._components.config.expert) else {}

    def check_file(self, origin: str, metadata: Mapping[str, str]) -> None:
        """The experts have the same layers, but different weights, so a LoRA of one means nothing to the other."""
        own = self._components.config.expert
        in_name = re.search(_NOISE_LEVEL, origin.rpartition("/")[2].lower())  # "low" alone may be that of "low_poly"
        made_for = metadata.get("expert") or (in_name and in_name[1])
        if own and made_for and made_for != own:
            evidence = "was trained" if "expert" in metadata else "is named as a LoRA"
            raise UsageError(
                f"{origin} {evidence} for the {made_for}-noise expert, and model.expert is {own}. "
                f"Use a LoRA of the {own}-noise expert, or set model.expert to {made_for}."
            )

    comfy_naming = "original"

    def usage(self, arguments: str, *, is_lokr: bool) -> list[str]:
        if self._components.config.expert != "low":
            return super().usage(arguments, is_lokr=is_lokr)
        if is_lokr:
            return [f'pipeline.{OTHER_EXPERT}.load_lora_adapter({arguments}, prefix="transformer")']
        return [f"pipeline.load_lora_weights({arguments}, load_into_transformer_2=True)"]


class Wan(FlowFamily):
    name = "wan"
    comfy_naming = "original"
    pipeline_classes = ("WanPipeline",)
    single_file = SingleFileFormat(
        (
            _signature("2.1-T2V-1.3B", 1536, 16),
            _signature("2.2-TI2V-5B", 3072, 48),
            _signature("2.2-T2V-A14B", 5120, 16, f"{_EXPERT}|a14b"),
            _signature("2.1-T2V-14B", 5120, 16),
        )
    )
    _task: ClassVar[str] = "t2v"
    _experts_shift: ClassVar[float] = 12.0
    """The shift at which Wan's makers sample their model with two experts."""
    routing = RouteLayout(("blocks",), (ByToken("rotary_emb", 1), ByToken("temb", 1, ndim=4)))
    _latent_class, _mask_class, _text_class, _lora_class = WanLatent, ClipMask, WanText, WanLora
    _output_name = "frames"

    def __init__(self, files: ModelFiles, config: Config) -> None:
        super().__init__(files, config)
        if self._boundary and files.config("scheduler").get("flow_shift") == _CONVERTERS_SHIFT:
            self.components.scheduler_corrections = {"flow_shift": self._experts_shift}

    def noise_process(self, timesteps: TimestepsConfig) -> NoiseProcess:
        flow = super().noise_process(timesteps)
        if (boundary := self._boundary) is None:
            return flow
        lowest, highest = (boundary, 1.0) if self._config.expert == "high" else (0.0, boundary)
        if timesteps.range[0] >= highest or timesteps.range[1] <= lowest:
            raise UsageError(
                f"timesteps.range is {list(timesteps.range)}, but the {self._config.expert}-noise expert is only "
                f"used from {lowest:g} to {highest:g}. Unset it: an expert is trained within its own range."
            )
        return Truncated(flow, lowest, highest)

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        # The 5B model's pipeline repeats the timestep for every token, which gives the same with far more memory.
        return self._call(models, noisy, timesteps, inputs)

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        return super().generate(pipeline, request, num_frames=request.frames, **options)[0]

    @property
    def clips(self) -> ClipFormat:
        return _OF_5B if self._has_token_timesteps else _OF_14B

    @property
    def architecture(self) -> str:
        version = "2.2" if self._boundary or self._has_token_timesteps else "2.1"
        return f"wan-{version}-{self._task}" + (f"-{self._config.expert}-noise" if self._boundary else "")

    @property
    def other_expert(self) -> str | None:
        return OTHER_EXPERT if self._boundary else None

    def check_config(self) -> None:
        super().check_config()
        config, settings = self._config, self._settings
        if self._boundary and not config.expert:
            raise UsageError(
                "This model has two denoisers, and a run trains one. Set model.expert to high, which lays out the "
                "scene and its motion, or to low, which adds the detail. A second run trains the other."
            )
        if config.expert and (named := expert_in_name(self.files)) not in (None, config.expert):
            raise UsageError(f"model.expert is {config.expert}, but {config.path} is named as the {named}-noise one.")
        if settings["pos_embed_seq_len"] or settings["in_channels"] != self._input_channels:
            raise UsageError(
                f"model.path: {config.path} takes a last frame or a control video too, which is not supported."
            )

    def _call(self, models: Models, hidden: Tensor, sigmas: Tensor, inputs: Inputs, **more: Any) -> Tensor:
        text = inputs["text"]["sequence"]
        return models[self.denoiser](
            hidden_states=hidden, timestep=sigmas * _TIMESTEPS, encoder_hidden_states=text, return_dict=False, **more
        )[0]

    @property
    def _input_channels(self) -> int:
        return int(self._settings["out_channels"])

    @property
    def _boundary(self) -> float | None:
        """The noise level, after shifting, from which the high-noise expert is used."""
        return self.files.index.get("boundary_ratio")

    @property
    def _has_token_timesteps(self) -> bool:
        return bool(self.files.index.get("expand_timesteps"))


class WanImageToVideo(Wan):
    """The 14B models get the first frame in further channels. The 5B model gets it in place of its first latent."""

    name = "wan-i2v"
    pipeline_classes = ("WanImageToVideoPipeline",)
    single_file = SingleFileFormat(
        (
            _signature("2.1-I2V-14B-720P", 5120, 36, "720", has_clip=True),
            _signature("2.1-I2V-14B-480P", 5120, 36, has_clip=True),
            _signature("2.2-I2V-A14B", 5120, 36, "i2v"),
        )
    )
    _task = "i2v"
    _experts_shift = 5.0

    def __init__(self, files: ModelFiles, config: Config) -> None:
        super().__init__(files, config)
        assert isinstance(self.latent, ClipLatent)
        kind = FirstFrame if self._has_token_timesteps else PaddedFirstFrame
        self._first_frame = kind(self.components, self.latent)
        self._embedding = FirstFrameEmbedding(self.components) if self._settings["image_dim"] else None
        if self._has_token_timesteps:
            self.mask = ContinuationMask(self.components, self.latent)

    @property
    def prompt_reference(self) -> Condition:
        return Condition(self.components, self.latent)

    @property
    def conditions(self) -> list[Input]:
        return [self._first_frame, *filter(None, [self._embedding]), *super().conditions]

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        first, (batch, _, frames, height, width) = inputs["first_frame"]["mean"].to(noisy.dtype), noisy.shape
        is_given = torch.arange(frames, device=noisy.device) == 0
        if self._has_token_timesteps:
            by_token = (timesteps[:, None] * ~is_given).repeat_interleave(height // 2 * (width // 2), dim=1)
            return self._call(models, torch.cat([first, noisy[:, :, 1:]], dim=2), by_token, inputs)
        mask = is_given.to(noisy.dtype).view(-1, 1, 1).expand(batch, FRAMES_IN_A_LATENT, -1, height, width)
        image = inputs[self._embedding.name]["sequence"] if self._embedding else None
        hidden = torch.cat([noisy, mask, first], dim=1)
        return self._call(models, hidden, timesteps, inputs, encoder_hidden_states_image=image)

    @property
    def clips(self) -> ClipFormat:
        """Without stills, which would be their own first frame."""
        return super().clips._replace(lengths=super().clips.lengths[1:])

    @property
    def sampling_components(self) -> list[str]:
        return super().sampling_components + (self._embedding.encoders if self._embedding else [])

    def check_config(self) -> None:
        super().check_config()
        if self._embedding and self._config.max_tokens not in (None, WanText.default_tokens):
            raise UsageError(
                "model.max_tokens cannot be changed: this model takes all but the last 512 tokens for the image's."
            )

    @property
    def _input_channels(self) -> int:
        own = super()._input_channels
        return own if self._has_token_timesteps else 2 * own + FRAMES_IN_A_LATENT
