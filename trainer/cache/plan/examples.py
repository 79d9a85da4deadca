"""`sample.from_data`: sample prompts that are taken from the data set."""

import heapq
from contextlib import suppress

from trainer.base.errors import UsageError
from trainer.cache.plan.planning import SourceImage
from trainer.cache.plan.prompts import PromptReferences
from trainer.config import Config
from trainer.config.schema import PairConfig
from trainer.families import Family

_TRIES = 256


def choose_examples(
    config: Config, family: Family, images: list[SourceImage], files: PromptReferences
) -> list[PairConfig]:
    """Different prompts, chosen by the images' content, and first from a source for validation."""
    if not (config.sample.needs_examples and family.text):
        return []
    subjects = (image for image in images if not image.settings(config).regularisation)
    chosen: dict[tuple[str, ...], PairConfig] = {}
    for image in heapq.nsmallest(_TRIES, subjects, key=lambda image: (image.repeats > 0, image.record.digest)):
        prompt, references = image.captions(config)[0], [reference.name for reference in image.references]
        if family.prompt_reference is not family.reference:
            references = [image.source]  # for its first frame
        with suppress(UsageError):  # as for a member of a shard, which has no path
            for path in references:
                files.scan(path)
            target = image.source if image.references and image.container.kind == "image" else None
            chosen.setdefault((prompt, *references), PairConfig(prompt=prompt, references=references, target=target))
        if len(chosen) == config.sample.from_data:
            break
    return list(chosen.values())
