"""The images and clips to generate."""

import re
from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.cache.plan.references import check_count
from trainer.checkpoint.format import CheckpointMarker
from trainer.config import Config
from trainer.config.prompts import sample_prompts
from trainer.config.schema import PairConfig
from trainer.data.clips.videos import import_av
from trainer.families import Family
from trainer.model.sample_size import sample_frames

MAX_PROMPTS = 1000  # a rank holds all its encoded prompts, at up to 16 MB each
MAX_SAMPLES = 1_000_000


class Job(NamedTuple):
    file: str
    prompt: str
    seed: int
    references: tuple[str, ...] = ()
    target: str | None = None


def with_prompts(config: Config, prompts: Sequence[str] | None, references: Sequence[str] | None) -> Config:
    """The config with those that a command was given in place of its own."""
    changes: dict[str, object] = {}
    if references is not None:
        files = [references] if isinstance(references, str | PathLike) else references
        own = [pair.prompt for pair in config.sample.every_prompt]
        changes = {"prompts": own, "references": list(map(str, files)), "pairs": []}
    if prompts is not None:
        changes |= {"prompts": [prompts] if isinstance(prompts, str) else list(prompts), "pairs": []}
    return config.model_copy(update={"sample": config.sample.model_copy(update=changes)})


def with_examples(config: Config, marker: CheckpointMarker | None) -> Config:
    """The config with the prompts that `sample.from_data` gave the checkpoint's run, if it has no others."""
    if not (marker and config.sample.needs_examples):
        return config
    pairs = marker.provenance.parsed_config().sample.pairs
    return config.model_copy(update={"sample": config.sample.model_copy(update={"pairs": pairs})})


def plan_jobs(config: Config, family: Family) -> list[Job]:
    sample, pairs = config.sample, sample_prompts(config)
    prompts = [pair.prompt for pair in pairs]
    if not family.text:
        if prompts or sample.negative_prompt is not None or sample.guidance is not None:
            raise UsageError(f"This {family.name} model is unconditional: it takes no prompt and no guidance.")
        prompts, pairs = [""], [PairConfig.model_construct(prompt="", references=sample.references)]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise UsageError(
            f"Give 1 to {MAX_PROMPTS:,} prompts by --prompt, --prompts or sample.prompts, not {len(prompts):,}."
        )
    if len(prompts) * sample.images > MAX_SAMPLES:
        raise UsageError(
            f"{len(prompts):,} prompts with sample.images of {sample.images:,} are over the limit of "
            f"{MAX_SAMPLES:,} samples."
        )
    if garbled := [prompt for prompt in prompts if re.search("[\ud800-\udfff]", prompt)]:
        raise UsageError(f"The prompt {garbled[0]!a} is not UTF-8. Check the terminal's encoding, or use --prompts.")
    for pair in pairs:
        try:
            _check_references(len(pair.references), config, family)
        except ValueError as error:
            keys = "--reference, sample.references or sample.pairs"
            raise UsageError(f"The prompt `{pair.prompt}` cannot be sampled: {error}. See {keys}.") from None
    if is_clip := sample_frames(config, family) > 1:
        import_av()
    suffix = "mp4" if is_clip else "png"
    return [
        Job(file_name(number, pair.prompt, seed, suffix), pair.prompt, seed, tuple(pair.references), pair.target)
        for number, pair in enumerate(pairs, 1)
        for seed in range(config.seed, config.seed + sample.images)
    ]


def _check_references(number: int, config: Config, family: Family) -> None:
    if family.prompt_reference is family.reference:
        check_count(number, config, family)
    elif number != 1:
        raise ValueError(f"{family.name} takes one image as the clip's first frame, and it has {number}")


def file_name(number: int, prompt: str, seed: int, suffix: str = "png") -> str:
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:40].rstrip("-") or "image"
    return f"{number:04}-{words}-{seed}.{suffix}"
