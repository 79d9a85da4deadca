"""`steadytune init`: a commented config for one model and one source."""

import logging
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cache.planning import list_sources
from trainer.config import Config, with_values
from trainer.config.writing import as_scalar, check_is_new, output_dir_for
from trainer.data.sources import Container, check_sources_exist
from trainer.families import Family, likely_expert, open_family, settle_clips
from trainer.storage import LocalLocation, is_url, without_secrets

log = logging.getLogger(__name__)

_REFERENCES_HINT = (
    "\n      # references: [before]  # the folder of the images that were edited into these, with the same names"
)
_TEMPLATE = """\
# A LoRA for {family}. Run it with: steadytune run --config <this file>
# On every GPU of this machine: "$(steadytune configs)/launch.sh" --module trainer run --config <this file>
# Paths are relative to the working folder. Every key is described in SteadyTune's docs/config.md.
output_dir: {output_dir}
model:
  path: {model}{model_keys}
data:
  resolution: {resolution:<14} # buckets have about this many pixels squared{frames}
  sources:                   # found: {found}
    - path: {data}
      {caption}{references}
      # repeats: 1           # how often an epoch uses each image
# cache:
#   path: s3://bucket/cache  # to preprocess on one machine and train on another
method: lora                 # or full, with a learning rate near 1.0e-5
lora:
  rank: 16
train:
  epochs: 100                # the length follows the data, within these bounds
  min_steps: 500
  max_steps: 4000
  batch_size: {micro_batch}              # images in one micro-batch; lower it if memory runs out
  global_batch_size: 4       # images in one step, on any number of GPUs
optimizer:
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 50
checkpoint:
  every: 250
  keep: 3
export:
  every: 250                 # snapshots, for `steadytune compare`
sample:
  every: 250{samples}
"""


def write_starter(model: str, data: str, caption: str | None, out: Path) -> None:
    """Write a config for training a LoRA of `model` on `data` to the new file `out`."""
    check_is_new(out)
    if not (model and data):
        raise UsageError("--model and --data should not be empty.")
    output_dir = output_dir_for(out)
    source = {"path": data, "caption": caption}
    config = Config.model_validate({"output_dir": output_dir, "model": {"path": model}, "data": {"sources": [source]}})
    check_sources_exist(config)
    config = with_values(config, {"model.expert": likely_expert(config.model)}, "the config")
    family = open_family(config)
    config = settle_clips(config, family)
    files = list_sources(config).containers
    images = [file for file in files if file.kind == "image"]

    if family.text and images and not caption and not any(map(_has_caption, images)):
        log.warning("No image has a caption. Add .txt files, or fill in `caption` in %s.", out)
    if family.reference and 0 not in family.reference.counts:
        log.warning("This model learns from pairs. Fill in `references` in %s.", out)
    if is_url(data) and without_secrets(data) != data:
        log.warning("The credentials in the URL were left out of %s. Put them in the environment.", out)

    text = _TEMPLATE.format(
        family=family.name,
        output_dir=as_scalar(output_dir),
        model=as_scalar(model),
        model_keys=_model_keys(config, family),
        resolution=family.latent.native_resolution,
        frames=_frames_key(config) if family.clips else "",
        found=count(len(files), "image" if images and not family.clips else "file"),
        data=as_scalar(without_secrets(data)),
        caption=_caption_key(family, caption),
        references=_REFERENCES_HINT if family.reference else "",
        micro_batch=1 if family.clips else 2,
        samples=_sample_keys(config, family),
    )
    LocalLocation(out).write(text.encode())


def _has_caption(image: Container) -> bool:
    return bool(image.sidecars or image.caption or image.fallback_caption)


def _model_keys(config: Config, family: Family) -> str:
    text = ""
    if expert := config.model.expert:
        comment = "a run trains one: high lays out the scene and its motion, low adds the detail"
        text += f"\n  expert: {expert:<18} # {comment}"
    if family.distilled and family.distilled.training_adapter:
        text += f"\n  training_adapter: {family.distilled.training_adapter}  # keeps the distillation from wearing off"
    return text


def _frames_key(config: Config) -> str:
    text = f"\n  frames: {config.data.frames}  # a video takes the longest that it fills"
    if 1 in config.data.frames:
        text += ", and 1 takes stills"
    return text


def _caption_key(family: Family, caption: str | None) -> str:
    if caption:
        return f"caption: {as_scalar(caption)}"
    if family.text:
        return "# caption: a photo of sks dog    # for images that have none"
    return "# This model is unconditional, and needs no captions."


def _sample_keys(config: Config, family: Family) -> str:
    if not family.text:
        return "\n  images: 4\n  steps: 30"
    amount = "images: 2"
    if family.clips:
        lengths = config.data.frames[:3]  # a short clip keeps sampling quick
        amount = f"frames: {lengths[-1]}"
    return f"\n  {amount}\n  from_data: 2               # prompts from the data set, unless you give sample.prompts"
