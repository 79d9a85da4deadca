"""`steadytune init`: a commented config for one model and one source."""

import logging
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cache.plan import planning
from trainer.config import Config, with_values
from trainer.config.new_file import as_scalar, check_is_new, output_dir_for
from trainer.data.sources import check_sources_exist
from trainer.families import Family, likely_expert, open_family, settle_clips
from trainer.storage import LocalLocation, is_url, without_secrets

log = logging.getLogger(__name__)

_BATCH = 4

_REFERENCES = (
    "\n      # references: [before]  # the folder of the images that were edited into these, with the same names"
)
_EXPERT = "\n  expert: {:<18} # a run trains one: high lays out the scene and its motion, low adds the detail"
_ADAPTER = "\n  training_adapter: {}  # keeps the distillation from wearing off"
_FRAMES = "\n  frames: {}  # a video takes the longest that it fills{}"
_TEMPLATE = """\
# A LoRA for {family}. Run it with: steadytune run --config <this file>
# On every GPU of this machine: "$(steadytune configs)/launch.sh" --module trainer run --config <this file>
# Paths are relative to the working folder. Every key is described in SteadyTune's docs/config.md.
output_dir: {output_dir}
model:
  path: {model}{expert}{training_adapter}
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
  global_batch_size: {batch}       # images in one step, on any number of GPUs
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
    check_is_new(out)
    if not (model and data):
        raise UsageError("--model and --data should not be empty.")
    output_dir = output_dir_for(out)
    source = {"path": data, "caption": caption}
    config = Config.model_validate({"output_dir": output_dir, "model": {"path": model}, "data": {"sources": [source]}})
    check_sources_exist(config)
    config, family = _open_model(config)
    containers = planning.list_sources(config).containers

    images = [container for container in containers if container.kind == "image"]
    has_captions = caption or any(c.sidecars or c.caption or c.fallback_caption for c in images)
    if family.text and images and not has_captions:
        log.warning("No image has a caption. Add .txt files, or fill in `caption` in %s.", out)
    if family.reference and 0 not in family.reference.counts:
        log.warning("This model learns from pairs. Fill in `references` in %s.", out)
    if is_url(data) and without_secrets(data) != data:
        log.warning("The credentials in the URL were left out of %s. Put them in the environment.", out)
    hint = "# caption: a photo of sks dog    # for images that have none"
    no_caption = hint if family.text else "# This model is unconditional, and needs no captions."
    adapter = family.distilled.training_adapter if family.distilled else None
    text = _TEMPLATE.format(
        family=family.name,
        output_dir=as_scalar(output_dir),
        model=as_scalar(model),
        resolution=family.latent.native_resolution,
        found=count(len(containers), "image" if images and not family.clips else "file"),
        data=as_scalar(without_secrets(data)),
        caption=f"caption: {as_scalar(caption)}" if caption else no_caption,
        references=_REFERENCES if family.reference else "",
        expert=_EXPERT.format(config.model.expert) if config.model.expert else "",
        training_adapter=_ADAPTER.format(adapter) if adapter else "",
        frames=_FRAMES.format(config.data.frames, ", and 1 takes stills" * (1 in config.data.frames))
        if family.clips
        else "",
        micro_batch=1 if family.clips else 2,
        batch=_BATCH,
        samples=_sample_keys(config, family),
    )
    LocalLocation(out).write(text.encode())


def _sample_keys(config: Config, family: Family) -> str:
    if not family.text:
        return "\n  images: 4\n  steps: 30"
    amount = f"frames: {config.data.frames[:3][-1]}" if family.clips else "images: 2"
    return f"\n  {amount}\n  from_data: 2               # prompts from the data set, unless you give sample.prompts"


def _open_model(config: Config) -> tuple[Config, Family]:
    config = with_values(config, {"model.expert": likely_expert(config.model)}, "the config")
    family = open_family(config)
    return settle_clips(config, family), family
