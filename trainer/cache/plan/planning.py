"""Planning a data set: listing the sources, and fitting their images into buckets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.base.results import Skipped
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
from trainer.data.clips.cutting import NotAskedFor, cut_clips
from trainer.data.mixing import shares_of
from trainer.data.sources import Container, FindFiles, Listing, find_files, list_source
from trainer.data.sources.zips import is_zip
from trainer.data.variants import caption_variants
from trainer.families import Family
from trainer.families.inputs import Input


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
        try:
            return caption_variants(self.caption or "", config.captions, is_regularisation=is_regularisation)
        except ValueError as error:
            raise UsageError(f"The `captions` keys make the caption of {self.source} too long: {error}.") from None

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
    held_out_copies: list[SourceImage] = field(default_factory=list)
    """The images of training sources that are left out, because a source for validation has them too."""
    found: Counter[int] = field(default_factory=Counter)
    """The number of images in each source that the config asks for, usable or not."""
    archives: set[str] = field(default_factory=set)
    """The names of the files that hold many images: tar shards, tables and zips."""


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
        shares=shares_of(config.data.sources),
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
    listing: Listings,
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
    for index, own in enumerate(listing.by_source):
        plan.found[index] = len(own.skipped)
    plan.archives = {item.source for item in listing.skipped if is_zip(item.source)}
    for container in listing.containers:
        index = container.root.source
        plan.found[index] += len(targets[container])
        if container.kind != "image":
            plan.archives.add(container.name())
        elif container.archive:
            plan.archives.add(f"{container.root.label}/{container.archive.path}")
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
                if isinstance(problem, NotAskedFor):
                    plan.found[index] -= 1
                continue
            caption = container.caption or record.caption or defaults[index]
            caption = container.fallback_caption if caption is None else caption
            plan.images.append(SourceImage(container, record, fitted, mask, caption, repeats, partners))
    _hold_out_copies(plan)
    return plan


def _hold_out_copies(plan: Plan) -> None:
    """An image for validation is never trained on, under whatever name another source has it."""
    held_out = {image.record.digest for image in plan.images if not image.repeats}
    plan.held_out_copies = [image for image in plan.images if image.repeats and image.record.digest in held_out]
    if plan.held_out_copies:
        plan.images = [image for image in plan.images if not (image.repeats and image.record.digest in held_out)]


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
