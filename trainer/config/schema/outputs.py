"""What a run writes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from trainer.config.schema.values import Length, PathText, Precision, References, Section, Side, Text, matching

TrackerName = Literal["tensorboard", "wandb", "mlflow", "aim", "clearml", "comet_ml", "dvclive", "swanlab", "trackio"]
_MOST_PROFILED = 20  # the profiler holds its trace in memory


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """The number of steps between checkpoints. The last step is always saved."""
    every_minutes: PositiveFloat | None = 15
    """Also save once this many minutes have passed since the last checkpoint. Without a value, only `every` counts."""
    keep: PositiveInt = 3
    """The number of recent checkpoints to keep. Saves by the clock and finished results do not push them out."""
    allow_data_change: bool = False
    """Let a resumed run train on its sources as they are now. Otherwise it keeps the data that it began with."""
    start_from: PathText | None = None
    """The folder of a checkpoint to continue from, with its optimizer's state. It may be of this run or of another."""


class ValidationConfig(Section):
    split: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The fraction of images held out for validation, rounded up. The checkpoint with the best loss on them is kept."""
    max_images: Annotated[int, Field(ge=1, le=10_000)] = 64
    """The maximum number of held-out images."""
    levels: Annotated[int, Field(ge=1, le=100)] = 4
    """The number of noise levels at which each held-out image is evaluated, with the same noise every time."""
    every: PositiveInt | None = None
    """The number of steps between validations. Default: `checkpoint.every`."""
    averaged: bool = False
    """Validate the averaged weights of `ema` or `schedulefree` instead of the live ones."""


class ReportConfig(Section):
    html: bool = True
    """Write `report.html`, and keep it up to date during the run."""
    trackers: list[TrackerName] = []
    """Accelerate's experiment trackers that also get the metrics and samples."""
    project: Annotated[str, matching(r"[^/\\#?%:]{1,128}", "at most 128 characters, and none of / \\ # ? % :")] = (
        "steadytune"
    )
    """The trackers' project, or MLflow's experiment."""
    profile: tuple[PositiveInt, PositiveInt] | None = None
    """The first and last of up to 20 steps that torch's profiler traces. The trace is written into `profile/`."""

    @field_validator("profile")
    @classmethod
    def _check_span(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and not 0 <= steps[1] - steps[0] < _MOST_PROFILED:
            raise ValueError(f"should be a first step and a last, which span at most {_MOST_PROFILED} steps")
        return steps


class ExportConfig(Section):
    every: PositiveInt | None = None
    """The number of steps between LoRA snapshots, which go to `export/step-N` and are never removed."""
    dtype: Precision = "fp32"
    """The precision of exported weights."""
    averaged: bool = True
    """Export and sample the averaged weights of `ema` or `schedulefree`, if the checkpoint has them."""
    merged: bool = False
    """After training a LoRA, also write the model with the LoRA merged in, as `export/pipeline`."""
    single_file: bool = False
    """Also write the whole trained model as `export/model.safetensors`, for ComfyUI."""
    title: Text | None = None
    """The title in the exports' metadata. Default: the last part of `output_dir`."""
    trigger_words: list[Text] = []
    """The trigger words in the exports' metadata. Default: `captions.trigger`."""
    push_to: Annotated[str, matching(r"\w[\w.-]*/\w[\w.-]*", "owner/name")] | None = None
    """Upload the final export, or the best validated step's, and its model card to this `owner/name` on the hub."""
    private: bool = True
    """Create the `push_to` repository as private, and refuse to upload to a public one."""


class PairConfig(Section):
    prompt: str
    """The prompt."""
    references: References
    """The image files that the prompt edits, a ControlNet's condition, or a clip's first frame."""
    target: PathText | None = None
    """An image file of the wanted result, which the report shows beside the samples."""


class SampleConfig(Section):
    prompts: list[str] = []
    """The prompts for samples during training, and for `steadytune sample` unless it is given others."""
    references: References = []
    """The image files that each of `prompts` edits, a ControlNet's condition, or a clip's first frame."""
    pairs: list[PairConfig] = []
    """Further prompts, each with references of its own."""
    from_data: Annotated[int, Field(ge=0, le=64)] = 0
    """If no prompt is given, sample the captions of this many images of the data set, with their references."""
    every: PositiveInt | None = None
    """The number of steps between samples. If set, a run also samples before the first step and after the last."""
    negative_prompt: str | None = None
    """The negative prompt for classifier-free guidance. Default: the family's unconditional embedding."""
    images: Annotated[int, Field(ge=1, le=10_000)] = 1
    """The number of images for each prompt. Their seeds count up from `seed`."""
    height: Side | None = None
    """The height of samples in pixels. Default: `data.resolution`, or that area in the first reference's shape."""
    width: Side | None = None
    """The width of samples in pixels. Default: `data.resolution`, or that area in the first reference's shape."""
    frames: Length | None = None
    """The length of a video model's samples. With 1 they are images. Default: the longest of `data.frames`."""
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of denoising steps. Default: the pipeline's, or a few for a distilled model."""
    guidance: NonNegativeFloat | None = None
    """The guidance scale. Default: the pipeline's, or no guidance for a distilled model."""
    scheduler: Text | None = None
    """The diffusers scheduler to sample with, such as `DPMSolverMultistepScheduler`. Default: the model's."""
    karras_sigmas: bool = False
    """Space the scheduler's noise levels as Karras et al. do."""
    averaged: bool = False
    """During training, sample the averaged weights of `ema` or `schedulefree` instead of the live ones."""
    parallel: Literal["prompts", "ulysses", "ring", "pipefusion"] = "prompts"
    """How `steadytune sample` uses ranks: different images on each, context parallelism, or approximate PipeFusion."""
    warmup_steps: PositiveInt = 1
    """PipeFusion's first steps, which pass the whole image through the ranks in turn and are exact."""
    patches: Annotated[int, Field(ge=1, le=256)] | None = None
    """The parts of the image that flow through PipeFusion's ranks. Default: 4, or one for each rank if that is more."""

    @property
    def needs_examples(self) -> bool:
        """Whether the prompts have yet to be taken from the data."""
        return bool(self.from_data and not (self.prompts or self.pairs))

    @property
    def every_prompt(self) -> list[PairConfig]:
        """Each of `prompts` as a pair with the shared `references`, followed by `pairs`."""
        plain = (PairConfig.model_construct(prompt=text, references=self.references) for text in self.prompts)
        return [*plain, *self.pairs]
