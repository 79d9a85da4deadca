"""Every key, with its type, default and meaning."""

import math
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainer.storage import Location, locate

DEFAULT_STEPS = 1000
_LEAST_PRODIGY_LR = 0.01  # a rate meant for AdamW would train nothing


def _switch(value: object) -> object:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("should be auto, true or false") from None


def _colour(value: str) -> str:
    try:
        ImageColor.getrgb(value)
    except ValueError:
        raise ValueError("should be a colour such as white or '#808080'") from None
    return value


Switch = Annotated[Literal["auto"] | bool, BeforeValidator(_switch)]
Colour = Annotated[str, AfterValidator(_colour)]
Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=8, le=8192)]
Rank = Annotated[int, Field(ge=1, le=4096)]
Precision = Literal["fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )


class ModelConfig(Section):
    path: Text
    """A hub id, a diffusers folder or a .safetensors file. The family is detected."""
    base: Text | None = None
    """For a single file: the hub id or folder with the configs and whatever else it lacks. Default: detected."""
    vae: Text | None = None
    """Another VAE: a hub id, a folder or a .safetensors file."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    variant: Text | None = None
    """Prefer these weight files, such as `fp16`."""
    prediction_type: Literal["auto", "epsilon", "v_prediction", "flow"] = "auto"
    """What the denoiser predicts. `auto` follows the model's scheduler."""
    zero_terminal_snr: bool = False
    """End SD's or SDXL's schedule in pure noise, in training and in the export. It needs `v_prediction`."""
    guidance: NonNegativeFloat | None = None
    """The guidance that FLUX.1-dev and FLUX.2-dev are given in training. Default: 1."""
    max_tokens: Annotated[int, Field(ge=8, le=512)] | None = None
    """Captions are cut to this, and in most families padded to it. SD and SDXL take 77, 150, 225 or 300."""


class SourceConfig(Section):
    path: Text
    """A folder, tar shards or Parquet files (with `*` or braces), a hub data set, or a URL. The kind is detected."""
    caption: str | None = None
    """The caption of images that have none."""
    repeats: Annotated[int, Field(ge=1, le=100_000)] = 1
    """How often an epoch uses each image."""
    weight: PositiveFloat = 1.0
    """Multiplies the loss of its images."""
    regularisation: bool = False
    """Its images show the subject's class, and get no `captions.trigger`."""
    generate: Annotated[int, Field(ge=0, le=100_000)] = 0
    """For regularisation: while the folder has fewer images than this, the base model draws its `caption`."""
    mask: Text | None = None
    """Weigh the loss by each image's `alpha`, or by the image of the same name in this folder, where white counts."""
    several_captions: bool = False
    """Each line of a caption, item of a list, or row for the same file is a caption of its own."""
    folder_repeats: bool = True
    """Take kohya's folder names, such as `10_sks dog`, as further repeats and a fallback caption."""
    image_column: Text | None = None
    """The column of images, or of file names in a metadata file. Default: detected."""
    caption_column: Text | None = None
    """The column of captions, or their key in a shard's JSON. Default: detected."""
    split: Text | None = None
    """The split of a data set. Default: `train` if there is one."""
    subset: Text | None = None
    """The subset of a hub data set that has several."""
    revision: Text | None = None
    """A branch, tag or commit of a hub data set."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_generating(self) -> Self:
        if self.generate and not (self.regularisation and self.caption):
            raise ValueError("has `generate`, which needs `regularisation: true` and a `caption` to draw")
        return self


class DataConfig(Section):
    sources: list[SourceConfig] = []
    """Where the images are. Required, except with `--phase train`."""
    resolution: Side | None = None
    """Buckets have about this many pixels squared. Default: the model's own."""
    extra_resolutions: Annotated[list[Side], Field(max_length=8)] = []
    """Each epoch uses every image at each of these too."""
    flip: bool = False
    """Also cache each image mirrored, and take either at random."""
    crops: Annotated[int, Field(ge=1, le=16)] = 1
    """Cache this many crops, spread over what the bucket cuts off, and take one at random."""
    bucket_step: PositiveInt = 64
    """Bucket sides are multiples of this."""
    max_aspect_ratio: Annotated[float, Field(ge=1, le=16)] = 4.0
    """The longest bucket. Longer images are cropped to it."""
    background: Colour = "white"
    """Shows through transparent pixels."""
    max_skipped: Share = 0.5
    """Stop when more than this share of the images is unusable."""


class CaptionsConfig(Section):
    trigger: Text | None = None
    """Put before each caption that lacks it, and named in the exports' metadata."""
    prefix: Text | None = None
    """Put before every caption, with a comma."""
    suffix: Text | None = None
    """Put after every caption, with a comma."""
    shuffle_tags: bool = False
    """Shuffle the parts between commas."""
    tag_dropout: Share = 0.0
    """The share of those parts that is left out."""
    keep_tags: NonNegativeInt = 0
    """So many leading parts are neither moved nor left out."""
    variants: Annotated[int, Field(ge=1, le=256)] = 8
    """How many shuffled or thinned forms each caption gets. Each is encoded, unless `cache.captions` is off."""
    dropout: Share = 0.0
    """The share of samples that get the unconditional embedding instead."""


class CacheConfig(Section):
    path: Text | None = None
    """A folder or a URL. Default: `<output_dir>/cache`."""
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")] = "default"
    """Which data set, when several share a cache."""
    encode_on: Literal["all", "rank0"] = "all"
    """The ranks that read and encode."""
    captions: bool = True
    """Store encoded captions. If not, they are encoded in each step, and every device holds the text encoders."""
    batch_size: PositiveInt = 4
    """Images in one call of the VAE."""
    dtype: Literal["auto", Precision] = "auto"
    """How entries are stored. `auto` is fp32 for latents, and the text encoders' precision for captions."""
    vae_dtype: Literal["fp32", "bf16"] = "fp32"
    """The VAE's precision. fp16 is not offered, because SDXL's VAE overflows in it."""
    text_encoder_dtype: Literal["auto", Precision] = "auto"
    """The text encoders' precision. `auto` is fp32 for SD and SDXL, and otherwise as they were published."""
    shard_mb: Annotated[float, Field(gt=0, le=2048)] = 64
    """A shard is written when it reaches this size, or is a minute old."""
    mirror: Text | None = None
    """A local folder that keeps what training has read, so that later epochs need not fetch it."""
    mirror_gb: PositiveFloat = 50
    """The most that the mirror holds, for all ranks of a host together."""


class StorageConfig(Section):
    timeout: PositiveFloat = 30
    """Seconds that a call to a URL may take, plus one for each MB, before it is tried again."""
    patience: PositiveFloat = 300
    """Seconds that a call is tried for before the run stops."""


class LoraConfig(Section):
    rank: Rank = 16
    """The adapters' inner width."""
    alpha: PositiveFloat | None = None
    """The adapters are scaled by alpha / rank. Default: the rank."""
    rank_stabilised: bool = False
    """rsLoRA: scale by alpha / sqrt(rank) instead."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """Endings of the names of the layers to adapt, where `*` is any text. Default: the family's."""
    ranks: dict[Text, Rank] = {}
    """Other ranks for some layers, such as `{to_q: 4}`, at the same scale. The first ending that fits counts."""
    init_from: Text | None = None
    """A LoRA file to go on from. Its layers keep their ranks, and `targets` adds further ones."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Optimizer steps. Default: 1000, unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """Passes over the data, instead of `steps`."""
    batch_size: PositiveInt = 4
    """Images in one micro-batch."""
    global_batch_size: PositiveInt | None = None
    """Images in one step; a multiple of `batch_size`. Default: `batch_size` x ranks, or the checkpoint's."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` follows the launcher, then takes bf16 on recent GPUs, fp16 on older ones and fp32 on CPU."""
    compile: Switch = "auto"
    """Compile the repeated blocks. `auto` does from 1000 micro-batches a rank, or if the launcher asks; not `zero3`."""
    gradient_checkpointing: Switch = "auto"
    """Recompute activations to save memory. `auto` does when they would not fit."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    log_every: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("has both steps and epochs; keep one")
        if self.global_batch_size and self.global_batch_size % self.batch_size:
            raise ValueError(
                f"has global_batch_size {self.global_batch_size}, "
                f"which is not a multiple of batch_size {self.batch_size}"
            )
        return self


class TimestepsConfig(Section):
    distribution: Literal["auto", "uniform", "logit_normal", "mode", "cosmap"] = "auto"
    """How noise levels are drawn. `auto` is uniform for SD and SDXL, and logit-normal for flow matching."""
    logit_mean: float = 0.0
    """The logit-normal's location. Higher means more noise."""
    logit_std: PositiveFloat = 1.0
    """Its scale."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
    """How strongly `mode` favours middle levels."""
    shift: PositiveFloat | None = None
    """Moves levels towards noise; 1 leaves them. Default: as the model samples an image of that size."""
    range: tuple[Share, Share] = (0.0, 1.0)
    """Levels are squeezed into this part of the way from the image, 0, to pure noise, 1."""

    @field_validator("range")
    @classmethod
    def _check_order(cls, ends: tuple[float, float]) -> tuple[float, float]:
        if ends[0] >= ends[1]:
            raise ValueError("should go from a lower level to a higher one")
        return ends


class LossConfig(Section):
    kind: Literal["mse", "huber"] = "mse"
    """Huber's loss gives less weight to large errors."""
    huber_delta: PositiveFloat = 0.1
    """The error at which it turns from a square into a line."""
    min_snr_gamma: PositiveFloat | None = None
    """Weigh down levels whose signal-to-noise ratio is above this. 5 is usual."""
    noise_offset: NonNegativeFloat = 0.0
    """The deviation of noise that is added to each whole channel, which teaches dark and bright images."""


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw8bit", "adafactor", "prodigy", "schedulefree"] = "adamw"
    """All but `adamw` need the strategy `ddp`."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate. It is never scaled by the number of ranks."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Optimizer steps over which the rate rises to `lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of Adam's moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay."""
    lora_plus: PositiveFloat = 1.0
    """LoRA+: the up matrices' rate is this many times `lr`. 4 to 16 is usual."""
    d_coef: PositiveFloat = 1.0
    """Multiplies the rate that Prodigy finds."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.name == "prodigy" and (self.lr < _LEAST_PRODIGY_LR or self.lora_plus != 1):
            raise ValueError("is prodigy, which finds one rate for all weights; set lr to 1, and no lora_plus")
        if self.name == "schedulefree" and (self.schedule != "constant" or not self.betas[0]):
            raise ValueError("is schedulefree, which needs the schedule `constant` and a first beta above 0")
        return self


class EmaConfig(Section):
    decay: Beta | None = None
    """Keep a moving average of the trained weights, and export that. 0.999 averages about the last 1000 steps."""
    on_cpu: bool = False
    """Hold it in host memory, which costs a copy in every step. For `ddp`; ZeRO's `offload` includes it."""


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


class DistributedConfig(Section):
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp2"] = "auto"
    """How ranks share the model. `auto` follows the launcher's config, and is otherwise `ddp`."""
    offload: Literal["auto", "none", "optimizer", "weights", "all"] = "auto"
    """What ZeRO keeps in host memory. The weights need `zero3`. `auto` follows the launcher's config."""
    shard_size: PositiveInt | None = None
    """The ranks that share one copy of the model under `fsdp2`. Default: those of a node."""
    deepspeed_config: Text | None = None
    """A DeepSpeed JSON file. Default: the one that the launcher's config names."""
    timeout: PositiveFloat = 600
    """Seconds that an ordinary step may take, and that ranks wait for each other to start (30 at least)."""
    stall_timeout: PositiveFloat = 1800
    """Seconds that a long phase may go without progress."""
    heartbeat_timeout: PositiveFloat = 60
    """Seconds that a rank may be silent."""
    probe: bool = True
    """Try real collectives in child processes before the model loads."""
    probe_timeout: PositiveFloat = 60
    """Seconds that each try may take, after its imports."""
    fallback: bool = True
    """If the probe fails, turn off as few of NCCL's transports as make it pass."""


class Config(Section):
    output_dir: Text
    """The folder or URL that the run writes to."""
    seed: NonNegativeInt = 0
    """Fixes the adapters' start, the batch order and the noise."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or the whole denoiser."""
    demo: bool = False
    """Create a tiny model at `model.path` and shapes at the first source if they are absent, and draw samples."""
    demo_family: Literal["sdxl", "flux1"] = "sdxl"
    """The architecture of that tiny model."""
    storage_options: Annotated[dict[str, Any], Field(repr=False)] = {}
    """Passed to fsspec for URLs. Those under a key such as `s3://photos` apply only below it."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    captions: CaptionsConfig = CaptionsConfig()
    cache: CacheConfig = CacheConfig()
    storage: StorageConfig = StorageConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    timesteps: TimestepsConfig = TimestepsConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    ema: EmaConfig = EmaConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    sample: SampleConfig = SampleConfig()
    distributed: DistributedConfig = DistributedConfig()

    @field_validator("*", mode="before")
    @classmethod
    def _accept_an_empty_section(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[info.field_name or ""].annotation
        is_section = isinstance(kind, type) and issubclass(kind, Section)
        return {} if value is None and (is_section or info.field_name == "storage_options") else value

    @field_validator("storage_options")
    @classmethod
    def _check_prefixes(cls, options: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(value, dict) for key, value in options.items() if "://" in key):
            raise ValueError("should have a section of options under each URL")
        return options

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        optimizer, strategy = self.optimizer, self.distributed.strategy
        is_sharded = strategy not in ("auto", "ddp")
        if is_sharded and optimizer.name != "adamw":
            raise ValueError(f"optimizer.name {optimizer.name} needs whole weights, so not the strategy {strategy}")
        if is_sharded and self.ema.on_cpu:
            raise ValueError(f"ema.on_cpu is not for the strategy {strategy}, which shards the average")
        if optimizer.name == "schedulefree" and self.ema.decay is not None:
            raise ValueError("ema.decay is not for schedulefree, which is an average already")
        if optimizer.lora_plus != 1 and self.method != "lora":
            raise ValueError("optimizer.lora_plus needs method lora")
        if self.model.zero_terminal_snr and self.model.prediction_type in ("epsilon", "flow"):
            raise ValueError("model.zero_terminal_snr needs model.prediction_type v_prediction")
        return self

    @property
    def cache_path(self) -> str:
        return self.cache.path or f"{self.output_dir.rstrip('/')}/cache"

    def locate(self, path: str) -> Location:
        return locate(path, self.storage_options, timeout=self.storage.timeout, patience=self.storage.patience)
