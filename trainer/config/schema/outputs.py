"""What a run writes."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from trainer.config.schema.values import Precision, Section, Side, Text, shaped


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    keep: PositiveInt = 3
    """How many of the newest to keep."""
    allow_data_change: bool = False
    """Resume although the data set is not the one that the checkpoint was trained on."""


class ValidationConfig(Section):
    split: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The share of the images that is held out of training, rounded up. The checkpoint that is best on them is kept."""
    max_images: Annotated[int, Field(ge=1, le=10_000)] = 64
    """The most that are held out."""
    levels: Annotated[int, Field(ge=1, le=100)] = 4
    """Each is tried at so many noise levels, with the same noise every time."""
    every: PositiveInt | None = None
    """Steps between validations. Default: `checkpoint.every`."""


class ReportConfig(Section):
    html: bool = True
    """Keep `report.html` current."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Also send the metrics and samples to these."""
    project: Annotated[str, shaped(r"[^/\\#?%:]{1,128}", "at most 128 characters, and none of / \\ # ? % :")] = (
        "steadytune"
    )
    """The project in Weights & Biases."""


class ExportConfig(Section):
    every: PositiveInt | None = None
    """Steps between snapshots of a LoRA, in `export/step-N`. They are never removed."""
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
    push_to: Annotated[str, shaped(r"\w[\w.-]*/\w[\w.-]*", "owner/name")] | None = None
    """Upload the final export and its model card to this `owner/name` on the hub."""
    private: bool = True
    """Create that repository private, and refuse a public one."""


class SampleConfig(Section):
    prompts: list[str] = []
    """What a run draws, and `steadytune sample` unless it is given others."""
    every: PositiveInt | None = None
    """Steps between samples during training, which also draws before the first step and after the last."""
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
    """`steadytune sample` gives ranks different images, or splits each by one of two kinds of context parallelism."""

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if self.every and not self.prompts:
            raise ValueError("has `every`, but no `prompts` to draw")
        return self
