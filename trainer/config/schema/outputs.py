"""What a run writes."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
)

from trainer.config.schema.values import Precision, Section, Side, Text


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    keep: PositiveInt = 3
    """How many of the newest to keep."""
    allow_data_change: bool = False
    """Resume although the data set is not the one that the checkpoint was trained on."""


class ExportConfig(Section):
    dtype: Precision = "fp32"
    """The precision of exported weights."""
    averaged: bool = True
    """Export and sample the average of `ema` or `schedulefree`, where a checkpoint has one."""
    merged: bool = False
    """After a LoRA, also write the model with the LoRA merged in, as `export/pipeline`."""
    single_file: bool = False
    """Also write the whole trained model as `export/model.safetensors`. For SD and SDXL."""
    title: Text | None = None
    """The name in the files' metadata. Default: the last part of `output_dir`."""
    trigger_words: list[Text] = []
    """Words that prompts should have, for the files' metadata. Default: `captions.trigger`."""


class SampleConfig(Section):
    prompts: list[str] = []
    """What `steadytune sample` draws, unless it is given others."""
    negative_prompt: str | None = None
    """What to guide away from. Default: the family's unconditional embedding."""
    images: Annotated[int, Field(ge=1, le=10_000)] = 1
    """For each prompt. Their seeds count up from `seed`."""
    height: Side | None = None
    """In pixels. Default: `data.resolution`."""
    width: Side | None = None
    """In pixels. Default: `data.resolution`."""
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Denoising steps. Default: the pipeline's, or 4 for FLUX.1-schnell and distilled klein."""
    guidance: NonNegativeFloat | None = None
    """The guidance scale. Default: the pipeline's."""
    parallel: Literal["prompts", "ulysses", "ring"] = "prompts"
    """Ranks draw different images, or all work on each image by one of two kinds of context parallelism."""
