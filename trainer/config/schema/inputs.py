"""The model, the data, and the cache between them and training."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainer.config.schema.values import Colour, Precision, Section, Share, Side, Text, shaped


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
    clip_skip: Annotated[int, Field(ge=1, le=12)] = 1
    """For SD: read the text encoder's state after this layer, counted from the last. Anime models mostly use 2."""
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
    name: Annotated[str, shaped(r"\w[\w.-]{0,99}", "at most 100 letters, digits, dots, dashes and underscores")] = (
        "default"
    )
    """Which data set, when several share a cache."""
    encode_on: Literal["all", "rank0"] = "all"
    """The ranks that read and encode."""
    captions: bool = True
    """Store encoded captions. If not, they are encoded in each step, and every device holds the text encoders."""
    batch_size: PositiveInt | None = None
    """Images in one call of the VAE, or eight times as many captions. By default 4, or 1 on a CPU from 256 px."""
    vae_tile: Annotated[int, Field(ge=64, le=8192, multiple_of=64)] | None = None
    """Encode larger images in overlapping tiles of this side, in less memory. Their latents differ a little."""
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
