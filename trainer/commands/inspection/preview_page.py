"""The preview's page: every image beside its caption, mask and bucket, with the suspicious ones first."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageStat

from trainer.base.errors import UsageError
from trainer.base.text import name_some
from trainer.cache.plan.concerns import COPY, ENLARGED, find_concerns
from trainer.cache.plan.planning import SourceImage
from trainer.cache.plan.summary import Summary
from trainer.commands.inspection.survey import Survey
from trainer.data.near_copies import NearCopies
from trainer.export.metadata import title_of
from trainer.report.page import template

SIGNATURE = "SteadyTune preview"

_CARDS_SHOWN, _SKIPS_SHOWN = 2000, 200
_MOST_COMPARED = 20_000
_BLANK_DEVIATION = 2  # in levels of 255
_EMPTY_MASK_SHARE = 0.01
_MASK_LIKE_SHARE = 0.97  # of pixels that are black or white


@dataclass
class Card:
    image: SourceImage
    lines: list[dict[str, Any]] = field(default_factory=list)
    """The image's lines of samples.jsonl, one for each view."""
    doubts: list[str] = field(default_factory=list)
    is_held_out: bool = False

    def look_at(self, picture: Image.Image, *, is_mask: bool) -> None:
        """Add the doubts that only the pixels can raise."""
        statistics = ImageStat.Stat(levels := picture.histogram())
        extremes = sum(number for at, number in enumerate(levels) if not 16 <= at % 256 < 240) / sum(levels)
        if is_mask:
            self.doubts += ["Its mask hides nearly all of it"] * (statistics.mean[0] < 255 * _EMPTY_MASK_SHARE)
        elif max(statistics.stddev) < _BLANK_DEVIATION:
            self.doubts.append("Blank")
        elif extremes > _MASK_LIKE_SHARE and max(statistics.mean) - min(statistics.mean) < 1:
            self.doubts.append("Only black and white, like a mask")


def render_page(survey: Survey, summary: Summary, cards: list[Card]) -> str:
    config, is_whole = survey.config, len(cards) == len(survey.plan.images)
    concerns = find_concerns(survey.plan.images, has_text=survey.has_text)
    if len(cards) <= _MOST_COMPARED and not any(card.image.references for card in cards):  # edits are meant to be alike
        _note_copies(survey, cards)
        concerns.pop(COPY, None)
    for concern, images in concerns.items():
        own = set(images)
        for card in cards:
            card.doubts += [concern.label] * (card.image in own)
    if is_whole:  # else it would decode the rest
        with suppress(UsageError):  # a split that cannot work is no reason not to look at the images
            held_out, is_exact = survey.held_out()
            for card in cards:
                card.is_held_out = is_exact and card.image in held_out
    # Small images are common and mostly harmless, so they come after the other suspicious ones.
    ordered = sorted(cards, key=lambda card: (-len(set(card.doubts) - {ENLARGED.label}), -len(card.doubts)))
    return template("commands/inspection/preview.html.jinja").render(
        signature=SIGNATURE,
        title=title_of(config),
        summary=summary,
        has_text=survey.has_text,
        previewed=len(cards),
        suspicious=sum(bool(card.doubts) for card in cards),
        cards=ordered[:_CARDS_SHOWN],
        most_compared=_MOST_COMPARED,
        skipped=sorted(survey.plan.skipped)[:_SKIPS_SHOWN],
        skipped_count=len(survey.plan.skipped),
    )


def _note_copies(survey: Survey, cards: list[Card]) -> None:
    thumbnails = survey.thumbnails.of([card.image for card in cards]).column()
    copies = NearCopies(b"".join(thumbnails.to_pylist()))
    seen: set[int] = set()
    for first, card in enumerate(cards):
        if first not in seen and (group := sorted(set(copies.of(first).tolist()) - seen - {first})):
            seen |= {first, *group}
            card.doubts.append(f"Looks the same as {name_some([cards[other].image.source for other in group], 3)}")
            for other in group:
                cards[other].doubts.append(f"Looks the same as {card.image.source}")
