"""The model to train."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from trainer.config.schema.values import PathText, Section, Switch, Text


class ModelConfig(Section):
    path: PathText
    """The model to train: a hub id, a diffusers folder, or a .safetensors or .gguf file."""
    family: Text | None = None
    """The family, such as a plug-in's. Default: detected from the model's pipeline."""
    base: PathText | None = None
    """The hub id or folder that supplies a single-file model's configs and missing components. Default: detected."""
    vae: PathText | None = None
    """A VAE to use instead of the model's own: a hub id, a folder or a .safetensors file."""
    text_encoders: dict[Text, PathText] = {}
    """Text encoders to use instead of the model's own, by their names in its pipeline, such as `text_encoder_2`."""
    revision: Text | None = None
    """The model's branch, tag or commit on the hub."""
    variant: Text | None = None
    """The variant of the weight files to prefer, such as `fp16`."""
    prediction_type: Literal["auto", "epsilon", "v_prediction", "flow"] = "auto"
    """What the denoiser predicts. `auto` follows the model's scheduler."""
    zero_terminal_snr: bool = False
    """Rescale SD's or SDXL's noise schedule to end in pure noise, in training and the export. Needs `v_prediction`."""
    guidance: NonNegativeFloat | None = None
    """The embedded guidance scale that FLUX.1-dev and FLUX.2-dev are given in training. Default: 1."""
    clip_skip: Annotated[int, Field(ge=1, le=12)] = 1
    """The text encoder layer whose output SD uses, counted from the last, which is 1. Anime models mostly use 2."""
    max_tokens: Annotated[int, Field(ge=8, le=512)] | None = None
    """The tokens that captions are truncated to, and in most families padded to. SD and SDXL take 77, 150, 225, 300."""
    reference_resolution: Annotated[int, Field(ge=32, le=1024)] | None = None
    """An editing model's references have about this many pixels squared. Default: 1024, as in its pipeline."""
    expert: Literal["high", "low"] | None = None
    """The denoiser to train, of a model with two: the one for high noise levels or the one for low ones."""
    image_to_video: bool = False
    """Train Wan 2.2's 5B model, which does both tasks, to continue each clip's first frame."""
    distilled: Switch = "auto"
    """Whether the model was distilled to sample in a few steps. `auto` goes by its configs and its name."""
    training_adapter: PathText | None = None
    """A frozen LoRA that undoes the distillation during training. Samples and exports leave it out."""


class ControlNetConfig(Section):
    init_from: PathText | None = None
    """A ControlNet to go on from: a hub id or a diffusers folder. Default: a new one, copied from the denoiser."""
    layers: Annotated[int, Field(ge=1, le=64)] = 4
    """The double-stream blocks that a new FLUX.1 ControlNet copies."""
    single_layers: Annotated[int, Field(ge=0, le=64)] = 10
    """The single-stream blocks that a new FLUX.1 ControlNet copies."""
