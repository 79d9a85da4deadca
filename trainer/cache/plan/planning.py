"""Planning a data set: listing the sources, fitting their images into buckets, and checking the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from trainer import activity
from trainer.cache.compatibility import describe_sources, describe_variants
from trainer.cache.index import ModelIndex, Record
from trainer.cache.keys import InputRecipe
from trainer.cache.layout import Cache
from trainer.cache.manifest import Recipe
from trainer.cache.plan.masks import Mask, Masks, list_masks
from trainer.cache.plan.pixels import Crop, ScannedImage
from trainer.cache.plan.references import References, check_count, list_references
from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.buckets import Buckets, Clip, View
from trainer.data.captions import clean_caption
from trainer.data.clips.cutting import cut_clips
from trainer.data.sources import Container, FindFiles, Listing, find_files, list_source, name_neighbours
from trainer.data.variants import caption_variants
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.inputs import Input
from trainer.results import Skipped
from trainer.text import count, name_some

_SKIPS_SHOWN = 20


class SourceImage(NamedTuple):
    """A usable image or video, fitted into its buckets."""

    container: Container
    record: Record
    views: tuple[tuple[View, ...], ...]
    """For each resolution and clip, its crops and flips."""
    mask: Mask | None
    caption: str | None
    repeats: int
    references: tuple[ScannedImage, ...] = ()

    @property
    def source(self) -> str:
        return self.container.name(self.record.member)

    @property
    def has_own_caption(self) -> bool:
        return bool(self.container.caption or self.record.caption)

    def settings(self, config: Config) -> SourceConfig:
        return config.data.sources[self.container.root.source]

    def captions(self, config: Config) -> tuple[str, ...]:
        is_regularisation = self.settings(config).regularisation
        return caption_variants(self.caption or "", config.captions, is_regularisation=is_regularisation)

    def crops(self, view: View, config: Config) -> dict[str, Crop]:
        """The image, and its mask if it has one, by field."""
        crops = {"image": Crop.of(ScannedImage(self.container, self.record), view, config)}
        if self.mask:
            file, record, is_alpha = self.mask
            crops["mask"] = Crop(file, record.member, record.digest, view, "alpha mask" if is_alpha else "grey mask")
        return crops

    def reference_crops(self, kind: Input | None, view: View, config: Config) -> list[Crop]:
        """The references as this input sees them beside that view of the image."""
        if kind is None:
            return []
        return [
            Crop.of(each, kind.view_of(each.record.height, each.record.width, view), config) for each in self.references
        ]

    def reference_sizes(self, kind: Input | None, view: View, config: Config) -> tuple[tuple[int, int], ...]:
        return tuple((crop.view.height, crop.view.width) for crop in self.reference_crops(kind, view, config))

    def first_crop(self, config: Config) -> Crop:
        return self.crops(self.views[0][0], config)["image"]


@dataclass
class Listings(Listing):
    """The listings of all sources, merged."""

    by_source: list[Listing] = field(default_factory=list)


@dataclass
class Plan:
    images: list[SourceImage] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


class Shapes(NamedTuple):
    resolution: int
    bucket_step: int
    max_aspect_ratio: float


def choose_shapes(config: Config, family: Family) -> Shapes:
    data, multiple = config.data, family.latent.side_multiple
    resolution = data.resolution or family.latent.native_resolution
    step = data.bucket_step
    if step > resolution and "bucket_step" not in data.model_fields_set:
        step = multiple
    if step % multiple or step > min([resolution, *data.extra_resolutions]):
        raise UsageError(
            f"data.bucket_step is {step}. It should be a multiple of {multiple} for this model, "
            f"and at most data.resolution ({min([resolution, *data.extra_resolutions])})."
        )
    return Shapes(resolution, step, data.max_aspect_ratio)


def write_recipe(config: Config, family: Family, shapes: Shapes, kinds: list[Input]) -> Recipe:
    index = ModelIndex(Cache.of(config))
    inputs = {kind.name: InputRecipe.of(kind, family, config.cache, index) for kind in kinds}
    index.save()
    return Recipe(
        family=family.name,
        inputs=inputs,
        background=config.data.background,
        sources=describe_sources(config),
        variants=describe_variants(config),
        holds_captions=config.cache.captions,
        **shapes._asdict(),
    )


def list_sources(config: Config, find: FindFiles | None = None) -> Listings:
    merged, find = Listings(), find or partial(find_files, config)
    with activity.phase("listing the sources"):
        for index in range(len(config.data.sources)):
            listing = list_source(config, index, find)
            masks = list_masks(config, index, listing.containers, find)
            list_references(config, index, listing, find)
            # Their folders may lie in the source. A reference that the metadata names may be a target too.
            roots = {container.root for container in listing.containers[:1]}
            others = [file for files in listing.references.values() for file in files if file.root not in roots]
            places = {f"{file.root.address}/{file.path}".rstrip("/") for file in (*masks, *others)}
            merged.containers += [
                c for c in listing.containers if not places or f"{c.root.address}/{c.path}" not in places
            ]
            merged.masks += masks
            merged.references |= listing.references
            merged.named_references |= listing.named_references
            merged.skipped += listing.skipped
            merged.left_out += listing.left_out
            merged.other_files += listing.other_files
            merged.by_source.append(listing)
    return merged


def plan_images(
    config: Config,
    shapes: Shapes,
    listing: Listing,
    records: dict[Container, list[Record]],
    family: Family | None = None,
) -> Plan:
    """With a `family`, the images whose references it cannot take are skipped."""
    data, plan, references = config.data, Plan(skipped=list(listing.skipped)), References(config, listing, records)
    targets = {container: references.targets_in(container) for container in listing.containers}
    masks = Masks(config, listing.masks, targets | {mask: records[mask] for mask in listing.masks})
    resolutions = dict.fromkeys([shapes.resolution, *data.extra_resolutions])
    buckets = [Buckets(*shapes._replace(resolution=resolution)) for resolution in resolutions]

    @cache
    def views(height: int, width: int, seconds: float) -> tuple[tuple[View, ...], ...]:
        clips: Sequence[Clip | None] = cut_clips(seconds, data) if data.frames else [None]
        centred = (each.fit(height, width)._replace(clip=clip) for each in buckets for clip in clips)
        return tuple(view.variants(data.crops, flip=data.flip) for view in centred)

    defaults = [source.caption and (clean_caption(source.caption) or "") for source in config.data.sources]
    for container in listing.containers:
        index = container.root.source
        source = config.data.sources[index]
        repeats = 0 if source.validation else source.repeats * container.repeats
        for record in targets[container]:
            try:
                if record.problem:
                    raise ValueError(record.problem)
                mask, partners = masks.of(container, record), references.of(container, record)
                fitted = views(record.height, record.width, record.seconds)
                if partners and family:
                    _check_references_fit(config, family, partners, fitted)
            except ValueError as problem:
                plan.skipped.append(Skipped(container.name(record.member), str(problem)))
                continue
            caption = container.caption or record.caption or defaults[index]
            caption = container.fallback_caption if caption is None else caption
            plan.images.append(SourceImage(container, record, fitted, mask, caption, repeats, partners))
    return plan


def _check_references_fit(
    config: Config, family: Family, references: tuple[ScannedImage, ...], views: tuple[tuple[View, ...], ...]
) -> None:
    check_count(len(references), config, family)
    for reference, (view, *_) in product(references, views):
        try:
            assert family.reference
            family.reference.view_of(reference.record.height, reference.record.width, view)
        except ValueError as error:
            raise ValueError(f"its reference {reference.name} cannot be used: {error}") from None


def check_some_train(plan: Plan) -> None:
    if not any(image.repeats for image in plan.images):
        raise UsageError("All the usable images are for validation, and none is left to train on.")


def check_captions(config: Config, family: Family, plan: Plan, listing: Listing) -> None:
    if not family.text:
        if config.captions.model_dump(exclude_defaults=True):
            raise UsageError(f"This {family.name} model is unconditional, so the `captions` keys would do nothing.")
        return
    is_decorated = config.captions.trigger or config.captions.prefix or config.captions.suffix  # the summary warns
    if not is_decorated and all(image.caption is None for image in plan.images):
        bare = [image.source for image in plan.images]
        others = name_some(name_neighbours(listing, config))
        raise UsageError(
            f"No image has a caption. Found {name_some(bare, 3)}, and beside them {others}.\n"
            "Put each caption in a .txt file named like its image, or give them all one:\n"
            "  --set data.sources.0.caption='a photo of sks dog'"
        )


def check_skips(config: Config, usable: int, skipped: list[Skipped]) -> None:
    total = usable + len(skipped)
    if usable == 0 or len(skipped) > total * config.data.max_skipped:
        raise UsageError(
            f"{len(skipped):,} of {count(total, noun_of(config))} cannot be used, "
            f"and data.max_skipped allows {config.data.max_skipped:.0%}:{_list_skips(skipped)}"
        )


def describe_skips(config: Config, skipped: list[Skipped]) -> str:
    return f"Skipped {count(len(skipped), noun_of(config))}:{_list_skips(skipped)}"


def noun_of(config: Config) -> str:
    """What messages call the things that the sources hold."""
    return "file" if config.data.frames else "image"


def _list_skips(skipped: list[Skipped]) -> str:
    lines = [f"{item.source}: {item.reason}" for item in sorted(skipped)[:_SKIPS_SHOWN]]
    if len(skipped) > _SKIPS_SHOWN:
        lines.append(f"and {len(skipped) - _SKIPS_SHOWN:,} more; `--phase preprocess --json` lists all")
    return "".join(f"\n  {line}" for line in lines)
