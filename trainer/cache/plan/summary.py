"""The summary of what a run will train on, which comes before any encoding."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.base.redaction import printable_line
from trainer.base.text import count, name_some
from trainer.cache.plan.concerns import NO_CAPTION, Concern, find_concerns
from trainer.cache.plan.data_checks import describe_skips, noun_of
from trainer.cache.plan.planning import Listings, Plan, SourceImage
from trainer.config import Config
from trainer.data.mixing import mix, shares_of
from trainer.data.sources import LeftOut, Listing, name_neighbours
from trainer.data.sources.base import extension
from trainer.data.transcript import TranscribedLogger
from trainer.storage import without_secrets

log = TranscribedLogger(__name__)

_MOST_ROWS = 12
_CAPTION_LISTS = {"json", "jsonl", "ndjson", "csv", "tsv", "parquet", "xlsx"}
_CAPTION_FILES = {"txt", "text", "cap", "caption", "captions", "tag", "tags", "prompt", "cls", "md", "rtf", "xml"}


@dataclass(frozen=True)
class SourceSummary:
    """A source, or one of its folders if those set their own repeats."""

    source: int
    path: str
    regularisation: bool
    images: int
    repeats: int
    share: float
    """Its fraction of the samples."""
    captioned: int
    """The number of images with a caption of their own."""
    uncaptioned: int
    """The number of images with no caption at all. The rest have the source's, or that of their folder's name."""
    example: str | None
    """The first image's caption, as the text encoder gets it. None for an unconditional model."""
    references: int = 0
    """The number of different references that its images have."""

    @property
    def name(self) -> str:
        return (
            self.path
            + " (class images)" * self.regularisation
            + " (validation)" * (not self.repeats)
            + f" ({count(self.references, 'reference')})" * bool(self.references)
        )

    @property
    def captions(self) -> str:
        shared = self.images - self.captioned - self.uncaptioned
        kinds = {"own": self.captioned, "shared": shared, "missing": self.uncaptioned}
        return ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number and self.example is not None)

    @property
    def percentage(self) -> str:
        return "<1%" if 0 < self.share < 0.005 else f"{self.share:.0%}"


@dataclass(frozen=True)
class Summary:
    images: int
    samples: int
    """The samples of an epoch, with all repeats and resolutions, before any are held out for validation."""
    sources: list[SourceSummary]
    left_out: list[str]
    warnings: list[str]
    clips: str | None = None
    """For a video model, a sentence on the clips that are cut from the files."""

    def report(self) -> None:
        noun = "file" if self.clips else "image"
        rows = [("Source", f"{noun.title()}s", "Repeats", "Share", "Captions", "For example")]
        for row in self.sources[:_MOST_ROWS]:
            example = "" if row.example is None else f'"{row.example[:50]}{"..." * (len(row.example) > 50)}"'
            rows.append((row.name, f"{row.images:,}", f"{row.repeats:,}", row.percentage, row.captions, example))
        columns = list(zip(*rows, strict=True))[: 4 if self.sources[0].example is None else None]
        padded = [
            [f"{cell:{to}{max(map(len, own))}}" for cell in own] for own, to in zip(columns, "<>>><<", strict=False)
        ]
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        if rest := self.sources[_MOST_ROWS:]:
            lines.append(f"and {len(rest):,} more, with {sum(row.share for row in rest):.0%}; `plan --json` lists all")
        title = f"Training data: {count(self.images, noun)}, {count(self.samples, 'sample')} with repeats"
        lines = [title, *lines, *filter(None, [self.clips]), *self.left_out]
        log.info("%s", "\n  ".join(map(printable_line, lines)))
        for warning in self.warnings:
            log.warning("%s", warning)


def summarise(config: Config, listing: Listings, plan: Plan, *, has_text: bool) -> Summary:
    sizes = [0] * len(config.data.sources)
    for image in plan.images:
        sizes[image.container.root.source] += image.repeats * len(image.views)
    factors, passes = mix(sizes, shares_of(config.data.sources))
    total = int((factors * sizes).sum())
    samples, scales = round(total / passes), (factors / total).tolist()
    parts: dict[tuple[int, int, str | None], list[SourceImage]] = {}
    for image in plan.images:
        file = image.container
        kohya_words = file.fallback_caption if file.repeats > 1 else None
        parts.setdefault((file.root.source, file.repeats, kohya_words), []).append(image)
    folders = Counter(source for source, *_ in parts)
    rows = [
        _row(config, _folder_of(images) if folders[source] > 1 else _path(config, source), images, scales, has_text)
        for (source, *_), images in parts.items()
    ]
    warnings = [
        *(_of_unread_captions(config, listing, plan.images) if has_text else ()),
        *(_of_concern(config, *found) for found in find_concerns(plan.images, has_text=has_text).items()),
        *_of_tags(config, plan.images),
        *([describe_skips(config, plan.skipped)] if plan.skipped else ()),
    ]
    left_out = [*map(_of_left_out, listing.left_out)]
    if copies := [image.source for image in plan.held_out_copies]:
        left_out.append(
            f"Left out {count(len(copies), noun_of(config))} that a source for validation has too: "
            f"{name_some(copies, 3)}."
        )
    return Summary(len(plan.images), samples, rows, left_out, warnings, _of_clips(config, plan.images))


def _of_clips(config: Config, images: list[SourceImage]) -> str | None:
    clips = [clip for image in images for clip in {view.clip for view, *_ in image.views} if clip]
    if not clips:
        return None
    lengths = sorted(Counter(clip.frames for clip in clips).items(), reverse=True)
    kinds = ", ".join(count(n, "still") if frames == 1 else f"{n:,} of {frames} frames" for frames, n in lengths)
    used, whole = sum(clip.frames * clip.interval for clip in clips), sum(image.record.seconds for image in images)
    share = (
        f" They cover {min(used / whole, 1):.0%} of {whole:,.1f} s of video (data.frames, data.max_clips)."
        if whole
        else ""
    )
    return f"Clips at {config.data.fps:g} frames a second: {kinds}.{share}"


def _row(config: Config, path: str, images: list[SourceImage], scales: list[float], has_text: bool) -> SourceSummary:
    first = images[0]
    return SourceSummary(
        source=first.container.root.source,
        path=path,
        regularisation=first.settings(config).regularisation,
        images=len(images),
        repeats=first.repeats,
        share=first.repeats * sum(len(image.views) for image in images) * scales[first.container.root.source],
        captioned=sum(image.has_own_caption for image in images),
        uncaptioned=sum(image.caption is None for image in images),
        example=first.captions(config)[0] if has_text else None,
        references=len({reference.record.digest for image in images for reference in image.references}),
    )


def _path(config: Config, source: int) -> str:
    return without_secrets(config.data.sources[source].path)


def _folder_of(images: list[SourceImage]) -> str:
    folder = posixpath.commonpath({posixpath.dirname(image.container.path) for image in images})
    return posixpath.join(images[0].container.root.label, folder).rstrip("/")


def _of_left_out(files: LeftOut) -> str:
    return f"Left out {count(len(files.names), files.what)}: {name_some(list(files.names), 3)}. {files.advice}"


def _of_concern(config: Config, concern: Concern, images: list[SourceImage]) -> str:
    names = name_some([image.source for image in images[:3]]) + f" and {len(images) - 3:,} more" * (len(images) > 3)
    sources = {image.container.root.source: image for image in images} if concern is NO_CAPTION else {}
    captions = dict.fromkeys(image.captions(config)[0] for image in sources.values())
    instead = " or ".join(f'only "{caption}"' if caption else "an empty one" for caption in captions)
    return concern.warning.format(images=count(len(images), noun_of(config)), names=names, instead=instead)


def _of_tags(config: Config, images: list[SourceImage]) -> Iterator[str]:
    varies_tags = config.captions.shuffle_tags or config.captions.tag_dropout
    if varies_tags and not any("," in (image.caption or "") for image in images):
        yield (
            "No caption has a comma, so each is a single tag: captions.shuffle_tags has nothing to shuffle, and "
            "captions.tag_dropout drops the whole caption. Separate the tags with commas."
        )


def _of_unread_captions(config: Config, listing: Listings, images: list[SourceImage]) -> Iterator[str]:
    lacking: dict[int, list[SourceImage]] = {}
    for image in images:
        if not image.has_own_caption:
            lacking.setdefault(image.container.root.source, []).append(image)
    totals = Counter(image.container.root.source for image in images) if lacking else Counter()
    for source, own in lacking.items():
        if unread := _like_captions(config, listing.by_source[source], own, is_all=len(own) == totals[source]):
            yield (
                f"{_path(config, source)} has no caption file for {count(len(own), 'image')}, but it has "
                f"{count(len(unread), 'file')} that may hold captions and gave none: {name_some(unread, 3)}. "
                "A caption belongs in a .txt file beside its image and named like it, "
                f"or in a file that data.sources.{source}.metadata names."
            )


def _like_captions(config: Config, listing: Listing, lacking: list[SourceImage], *, is_all: bool) -> list[str]:
    """The text files that are named like these images. If those are all of the source's, any text file or table."""
    files = [name for name in name_neighbours(listing, config) if extension(name) in _CAPTION_FILES | _CAPTION_LISTS]
    stems = {_stem(image.record.member or image.container.path) for image in lacking} if files else set()
    return [name for name in files if _stem(name) in stems or (is_all and _stem(name) not in ("readme", "license"))]


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].casefold()
