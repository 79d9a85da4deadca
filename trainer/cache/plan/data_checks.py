"""The checks that stop a run whose data would train something other than what was meant."""

from collections import Counter

from trainer.base.errors import UsageError
from trainer.base.redaction import printable_line
from trainer.base.results import Skipped
from trainer.base.text import count, name_some
from trainer.cache.plan.planning import Listings, Plan, SourceImage
from trainer.config import Config
from trainer.config.prompts import PLACEHOLDER, TRIGGER_PLACEHOLDER
from trainer.data.sources import name_neighbours
from trainer.data.variants import mentions
from trainer.families import Family
from trainer.storage import without_secrets

_SKIPS_SHOWN = 20


def check_usable(config: Config, plan: Plan) -> None:
    """Refuse a plan that has lost too many images, or that has no subject left to train."""
    _check_skips_of_each_source(config, plan)
    _check_damaged_archives(config, plan)
    trained = {image.container.root.source for image in plan.images if image.repeats}
    if emptied := {image.container.root.source for image in plan.held_out_copies} - trained:
        raise UsageError(
            f"Every image of data.sources.{min(emptied)} is also in a source for validation, so none is trained on. "
            "Give the validation other images, or use validation.split instead."
        )
    if all(config.data.sources[index].regularisation for index in trained):
        raise UsageError("All images are class images. Unset `regularisation` for the source of the subject.")


def check_captions(config: Config, family: Family, plan: Plan, listing: Listings) -> None:
    if not family.text:
        if config.captions.model_dump(exclude_defaults=True):
            raise UsageError(f"This {family.name} model is unconditional, so the `captions` keys would do nothing.")
        return
    _check_metadata_was_read(listing)
    is_decorated = config.captions.trigger or config.captions.prefix or config.captions.suffix  # the summary warns
    if not is_decorated and all(image.caption is None for image in plan.images):
        others = name_some(name_neighbours(listing, config))
        raise UsageError(
            f"No image has a caption. Found {_name_some(plan.images)}, and beside them {others}.\n"
            "Put each caption in a .txt file named like its image, or give them all one:\n"
            "  --set data.sources.0.caption='a photo of sks dog'"
        )
    _check_placeholders(config, plan.images)
    _check_class_captions(config, plan.images)


def describe_skips(config: Config, skipped: list[Skipped]) -> str:
    return f"Skipped {count(len(skipped), noun_of(config))}:{_list_skips(skipped)}"


def noun_of(config: Config) -> str:
    """What messages call the things that the sources hold."""
    return "file" if config.data.frames else "image"


def _check_skips_of_each_source(config: Config, plan: Plan) -> None:
    """By source, so that hundreds of sound class images cannot hide the loss of a few photos of the subject."""
    share = config.data.max_skipped
    usable = Counter(image.container.root.source for image in (*plan.images, *plan.held_out_copies))
    for index, source in enumerate(config.data.sources):
        found = plan.found[index]
        lost = found - usable[index]
        allowed = max(found * share, 1) if share else 0
        if usable[index] and lost <= allowed:
            continue
        path = without_secrets(source.path)
        if not usable[index]:
            raise UsageError(f"No {noun_of(config)} in {path} can be used:{_list_skips(plan.skipped)}")
        raise UsageError(
            f"{lost:,} of {count(found, noun_of(config))} cannot be used in {path}, "
            f"and data.max_skipped allows {share:.0%}:{_list_skips(plan.skipped)}\n"
            "Mend or remove them, or raise data.max_skipped to train without them."
        )


def _check_damaged_archives(config: Config, plan: Plan) -> None:
    """A damaged shard is listed as one skip, but may have lost thousands of images. So shards are counted apart."""
    share = config.data.max_skipped
    damaged = [item for item in plan.skipped if item.source in plan.archives]
    if len(damaged) > len(plan.archives) * share:
        raise UsageError(
            f"{len(damaged):,} of {count(len(plan.archives), 'archive or table', 'archives or tables')} cannot be "
            f"read whole, and data.max_skipped allows {share:.0%}:{_list_skips(damaged)}\n"
            "Mend or remove them, or raise data.max_skipped to train on what can be read."
        )


def _check_metadata_was_read(listing: Listings) -> None:
    for index, source in enumerate(listing.by_source):
        if source.unusable_metadata:
            key = f"data.sources.{index}"
            problems = "".join(f"\n  {printable_line(problem)}" for problem in source.unusable_metadata[:_SKIPS_SHOWN])
            raise UsageError(
                f"Some images of {key} have no caption, and a file that seems to hold them cannot be used:{problems}\n"
                f"Mend it, or name the right file in {key}.metadata. If it holds no captions, move it away, "
                f"or set {key}.caption (to '' for none)."
            )


def _check_placeholders(config: Config, images: list[SourceImage]) -> None:
    """Refuse the placeholders that nothing has replaced, which would be trained as plain text."""
    is_in_every_caption = PLACEHOLDER.search(f"{config.captions.prefix} {config.captions.suffix}")
    having: dict[str, list[SourceImage]] = {}
    for image in images:
        is_suspect = is_in_every_caption or PLACEHOLDER.search(image.caption or "")
        if is_suspect and (left := PLACEHOLDER.search("\n".join(image.captions(config)))):
            having.setdefault(left[0], []).append(image)
    if having:
        placeholder, own = next(iter(having.items()))
        remedy = f"""Remove it, or say what it stands for: --set 'captions.replace={{"{placeholder}": words}}'"""
        if TRIGGER_PLACEHOLDER.match(placeholder):
            remedy = "Name the word that it stands for: --set captions.trigger=sks"
        raise UsageError(
            f"{placeholder} would be trained as plain text, in the caption of {count(len(own), noun_of(config))}: "
            f"{_name_some(own)}.\n{remedy}"
        )


def _check_class_captions(config: Config, images: list[SourceImage]) -> None:
    if not (trigger := config.captions.trigger):
        return
    class_images = (image for image in images if image.settings(config).regularisation)
    if wrong := [image for image in class_images if any(mentions(text, trigger) for text in image.captions(config))]:
        raise UsageError(
            f"The trigger `{trigger}` is in the caption of {count(len(wrong), 'class image')}, so it would come to "
            f"mean the whole class: {_name_some(wrong)}. Remove it from those captions, and from the `captions` keys "
            "that add it to them, or choose a rarer word."
        )


def _name_some(images: list[SourceImage]) -> str:
    return name_some([image.source for image in images], 3)


def _list_skips(skipped: list[Skipped]) -> str:
    lines = [f"{item.source}: {item.reason}" for item in sorted(skipped)[:_SKIPS_SHOWN]]
    if len(skipped) > _SKIPS_SHOWN:
        lines.append(f"and {len(skipped) - _SKIPS_SHOWN:,} more; `plan --json --set data.max_skipped=1` lists all")
    return "".join(f"\n  {printable_line(line)}" for line in lines)
