"""The images and clips to generate: one for each prompt and seed."""

import re
from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.cache.pairing import check_reference_count
from trainer.checkpoint.format import CheckpointMarker
from trainer.config import Config
from trainer.config.prompts import sample_prompts
from trainer.config.schema import PairConfig
from trainer.data.videos import import_av
from trainer.families import Family
from trainer.model.sample_size import sample_frames

MAX_PROMPTS = 1000  # a rank holds all its encoded prompts, at up to 16 MB each
MAX_SAMPLES = 1_000_000


class SampleJob(NamedTuple):
    """One image or clip to generate."""

    file: str
    prompt: str
    seed: int
    references: tuple[str, ...] = ()
    target: str | None = None
    """The image that an edit should give, which the report shows beside the result."""


def with_prompts(config: Config, prompts: Sequence[str] | None, references: Sequence[str] | None) -> Config:
    """The config with a command's `--prompt` and `--reference` in place of its own. None keeps the config's."""
    if isinstance(prompts, str):
        prompts = [prompts]
    if isinstance(references, str | PathLike):
        references = [references]

    changes: dict[str, object] = {}
    if references is not None:
        changes["prompts"] = [pair.prompt for pair in config.sample.every_prompt]
        changes["references"] = [str(path) for path in references]
        changes["pairs"] = []
    if prompts is not None:
        changes["prompts"] = list(prompts)
        changes["pairs"] = []
    return config.model_copy(update={"sample": config.sample.model_copy(update=changes)})


def with_examples(config: Config, marker: CheckpointMarker | None) -> Config:
    """The config with the prompts that `sample.from_data` gave the checkpoint's run, if it has no others."""
    if not (marker and config.sample.needs_examples):
        return config
    pairs = marker.provenance.parsed_config().sample.pairs
    return config.model_copy(update={"sample": config.sample.model_copy(update={"pairs": pairs})})


def plan_jobs(config: Config, family: Family) -> list[SampleJob]:
    """A job for each of the config's prompts and seeds. Refuses prompts and references that the model cannot take."""
    sample = config.sample
    pairs = sample_prompts(config)
    if not family.text:
        if pairs or sample.negative_prompt is not None or sample.guidance is not None:
            raise UsageError(f"This {family.name} model is unconditional: it takes no prompt and no guidance.")
        pairs = [PairConfig.model_construct(prompt="", references=sample.references)]
    _check_prompts([pair.prompt for pair in pairs], sample.images)
    for pair in pairs:
        _check_references(pair, family)

    suffix = "png"
    if sample_frames(config, family) > 1:
        import_av()  # so that a missing library is reported before the model loads
        suffix = "mp4"

    jobs = []
    for number, pair in enumerate(pairs, 1):
        for seed in range(config.seed, config.seed + sample.images):
            file = file_name(number, pair.prompt, seed, suffix)
            jobs.append(SampleJob(file, pair.prompt, seed, tuple(pair.references), pair.target))
    return jobs


def file_name(number: int, prompt: str, seed: int, suffix: str = "png") -> str:
    """The name of a sample's file, such as `0001-a-red-fox-42.png`."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    shortened = words[:40].rstrip("-") or "image"
    return f"{number:04}-{shortened}-{seed}.{suffix}"


def _check_prompts(prompts: list[str], images_each: int) -> None:
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise UsageError(
            f"Give 1 to {MAX_PROMPTS:,} prompts by --prompt, --prompts or sample.prompts, not {len(prompts):,}."
        )
    if len(prompts) * images_each > MAX_SAMPLES:
        raise UsageError(
            f"{len(prompts):,} prompts with sample.images of {images_each:,} are over the limit of "
            f"{MAX_SAMPLES:,} samples."
        )
    for prompt in prompts:
        if re.search("[\ud800-\udfff]", prompt):  # Python's stand-ins for bytes that it could not decode
            raise UsageError(f"The prompt {prompt!a} is not UTF-8. Check the terminal's encoding, or use --prompts.")


def _check_references(pair: PairConfig, family: Family) -> None:
    references = len(pair.references)
    takes_first_frame = family.prompt_reference is not family.reference
    try:
        if not takes_first_frame:
            check_reference_count(references, family)
        elif references != 1:
            raise ValueError(f"{family.name} takes one image as the clip's first frame, and it has {references}")
    except ValueError as error:
        keys = "--reference, sample.references or sample.pairs"
        raise UsageError(f"The prompt `{pair.prompt}` cannot be sampled: {error}. See {keys}.") from None
