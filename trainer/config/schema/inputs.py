"""The data, and the cache between it and training."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainer.config.schema.values import (
    Colour,
    Length,
    PathText,
    Precision,
    References,
    Section,
    Share,
    Side,
    Text,
    as_list,
    matching,
)

_ROUNDING_OF_SHARES = 0.011  # three times 0.33 will do


def _encoding(name: str) -> str:
    try:
        "a".encode(name)  # which also refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ValueError("should be an encoding such as cp1252, cp1251, shift_jis or gbk") from None
    return codecs.lookup(name).name


class SourceConfig(Section):
    path: PathText
    """The images or videos: a folder, a zip, tars or Parquet files (with `*` or braces), a hub data set or a URL."""
    caption: str | None = None
    """The caption of images that have none."""
    repeats: Annotated[int, Field(ge=1, le=100_000)] = 1
    """How many times each epoch uses each image of this source."""
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    """This source's fraction of the samples trained on, whatever its size. Sources without one divide the rest."""
    validation: bool = False
    """Use the source only for the validation loss, and never train on it."""
    weight: PositiveFloat = 1.0
    """A factor on the loss of this source's images."""
    regularisation: bool = False
    """Use the source as class images, for prior preservation. They get no trigger, and by default half the samples."""
    generate: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Fill a regularisation folder up to this many images, which the base model generates from `caption`."""
    mask: PathText | None = None
    """The loss mask: `alpha`, or the folder of the masks, which may be the source's own (white is trained)."""
    references: References = []
    """What each image is edited from, or a ControlNet's condition: folders, columns, name endings or a shared file."""
    several_captions: bool = False
    """Treat each line of a caption, item of a list, or row for the same file as a separate caption."""
    folder_repeats: bool = True
    """Read kohya's folder names, such as `10_sks dog`, as a factor on `repeats` and a fallback caption."""
    image_column: Text | None = None
    """The column of images, or of file names in a metadata file. Default: detected."""
    caption_column: Text | None = None
    """The column of captions, or their key in a shard's JSON. Default: detected."""
    split: Text | None = None
    """The split to use. Default: `train`, if the source is clearly divided into splits."""
    subset: Text | None = None
    """The subset to use, for a hub data set that has several."""
    revision: Text | None = None
    """A branch, tag or commit of a hub data set."""
    metadata: PathText | None = None
    """The JSON, JSONL, CSV or Parquet file that gives the images' captions. Default: detected among the images."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding of caption and metadata files that have no byte-order mark, such as `gbk`. Default: UTF-8."""
    include_all: bool = False
    """Train on every image, also on other splits and on what looks like masks, control images or samples."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.generate and not (self.regularisation and self.caption):
            raise ValueError("has `generate`, which needs `regularisation: true` and a `caption` to generate from")
        if self.validation and (self.share or self.regularisation):
            raise ValueError("has `validation`, so it is not trained on, and takes no `share` or `regularisation`")
        if self.generate and self.references:
            raise ValueError("has `generate`, which makes no `references` for its images")
        return self


class DataConfig(Section):
    sources: list[SourceConfig] = []
    """The image sources. Required, except with `--phase train`."""
    resolution: Side | None = None
    """The training resolution in pixels: each bucket's area is about its square. Default: the model's own."""
    extra_resolutions: Annotated[list[Side], Field(max_length=8)] = []
    """Further resolutions. Each epoch also uses every image at each of them."""
    frames: Annotated[list[Length], Field(max_length=16), BeforeValidator(as_list)] = []
    """The clip lengths. A video takes the longest that it fills, and 1 takes stills. Default: the model's."""
    fps: Annotated[float, Field(ge=1, le=120)] | None = None
    """The frames taken from each second of a video. Default: the model's own rate."""
    max_clips: Annotated[int, Field(ge=1, le=1000)] = 4
    """The most clips that are cut from one long video. They are evenly spaced, and share its caption."""
    flip: bool = False
    """Also cache each image flipped horizontally, and train on either version at random."""
    crops: Annotated[int, Field(ge=1, le=16)] = 1
    """The number of crops to cache for each image, evenly spaced. Training picks one at random each time."""
    bucket_step: PositiveInt = 64
    """Bucket heights and widths are multiples of this many pixels."""
    max_aspect_ratio: Annotated[float, Field(ge=1, le=16)] = 4.0
    """The largest aspect ratio of a bucket. More elongated images are cropped to it."""
    background: Colour = "white"
    """The colour that fills transparent pixels."""
    max_skipped: Share = 0.05
    """Stop when more than this fraction of a source's images is unusable. Unless it is 0, one image always may be."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        shares = [source.share for source in self.sources if not source.validation]
        total = sum(filter(None, shares))
        if self.sources and not shares:
            raise ValueError("has only sources for validation, and none to train on")
        if None in shares and total > 1 - 1e-9:
            raise ValueError(f"has shares that add up to {total:g}, and leave nothing for the sources without one")
        if shares and all(shares) and abs(total - 1) > _ROUNDING_OF_SHARES:
            raise ValueError(f"has shares that add up to {total:g}, and not to 1")
        return self


class CaptionsConfig(Section):
    trigger: Text | None = None
    """A trigger word. It replaces `[trigger]` in captions and prompts, and is prepended to captions that lack it."""
    prefix: Text | None = None
    """Text that is prepended to every caption, with a comma."""
    suffix: Text | None = None
    """Text that is appended to every caption, with a comma."""
    shuffle_tags: bool = False
    """Shuffle each caption's comma-separated tags."""
    tag_dropout: Share = 0.0
    """The probability that each tag is dropped."""
    keep_tags: NonNegativeInt = 0
    """The number of leading tags that are never shuffled or dropped."""
    keep_separator: Text | None = None
    """A mark, as kohya's three bars, that is removed. Tags before it, and after a second one, always stay in place."""
    replace: dict[Text, Annotated[str, Field(max_length=255)]] = {}
    """Text to replace in every caption after its tags are shuffled, such as `{"a woman": ohwx}`."""
    variants: Annotated[int, Field(ge=1, le=256)] = 8
    """The number of variants of a caption under tag shuffling or dropout. Each is cached if `cache.captions` is on."""
    dropout: Share = 0.0
    """The probability that a sample gets the unconditional embedding instead of its caption."""


class CacheConfig(Section):
    path: PathText | None = None
    """The cache's folder or URL. Default: `<output_dir>/cache`."""
    name: Annotated[str, matching(r"\w[\w.-]{0,99}", "at most 100 letters, digits, dots, dashes and underscores")] = (
        "default"
    )
    """The name of this data set, for when several share a cache."""
    encode_on: Literal["all", "rank0"] = "all"
    """The ranks that read and encode the data during preprocessing."""
    captions: bool = True
    """Cache the text embeddings. If off, each step encodes its captions, and every device holds the text encoders."""
    batch_size: PositiveInt | None = None
    """The VAE's batch size; the text encoders' is 8 times that. Default: 4, or 1 for video and on a CPU from 256 px."""
    vae_tile: Annotated[int, Field(ge=64, le=8192, multiple_of=64)] | None = None
    """Encode larger images in overlapping tiles of this many pixels a side, to save memory. Latents differ a little."""
    dtype: Literal["auto", Precision] = "auto"
    """The dtype of cache entries. `auto` is fp32 for latents, and the text encoders' precision for captions."""
    vae_dtype: Literal["fp32", "bf16"] = "fp32"
    """The VAE's precision. fp16 is not offered, because SDXL's VAE overflows in it."""
    text_encoder_dtype: Literal["auto", Precision] = "auto"
    """The text encoders' precision. `auto` is fp32 for SD and SDXL, and otherwise that of the published weights."""
    shard_mb: Annotated[float, Field(gt=0, le=2048)] = 64
    """A cache shard is written when it reaches this size in MB, or is a minute old."""
    mirror: PathText | None = None
    """A local folder that keeps the cache entries that training has read, so that later epochs need not fetch them."""
    mirror_gb: PositiveFloat = 50
    """The mirror's size limit in GB, for all ranks of a host together."""


class StorageConfig(Section):
    timeout: PositiveFloat = 30
    """The seconds that a request to a URL may take, plus one for each MB, or that an upload to S3 may pause."""
    patience: PositiveFloat = 300
    """The seconds for which a request is retried, from its first failure, before the run stops."""
