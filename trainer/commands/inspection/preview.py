"""`steadytune preview`: each image and caption exactly as the encoders get it."""

import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.base.results import Skipped
from trainer.cache.plan.pixels import Crop, first_frame
from trainer.cache.plan.planning import SourceImage
from trainer.cache.plan.summary import Summary
from trainer.commands.inspection.preview_page import SIGNATURE, Card, render_page
from trainer.commands.inspection.survey import Survey
from trainer.config import Config
from trainer.data.buckets import View
from trainer.data.clips.mp4 import encode_mp4
from trainer.data.sources.finding import would_list
from trainer.families import open_family, settle_clips
from trainer.storage import Location

_OWN_FILE = re.compile(r"images/\d{6,}(-mask|-reference-\d+)?\.(png|mp4)")
_INDEX, _PAGE = "samples.jsonl", "index.html"

_Files = dict[Crop, list[tuple[Card, str]]]
"""For each crop, the cards that show it and the names of its files."""


@dataclass(frozen=True)
class Preview:
    samples: int
    index: str
    skipped: list[Skipped]
    page: str
    summary: Summary


def write_preview(config: Config, out: str, limit: int | None) -> Preview:
    folder = config.locate(out)
    earlier = _read_index(folder)
    _check_is_free(config, folder)
    family = open_family(config)
    survey = Survey(settle_clips(config, family), family)
    total = len(survey.plan.images)
    shown = min(limit or total, total)
    cards = [Card(survey.plan.images[number * total // shown]) for number in range(shown)]

    files = _name_files(survey, cards)
    planned = [line for card in cards for line in card.lines]
    _check_none_foreign(folder, _files_of(planned) - _files_of(earlier))
    _write_index(folder, earlier + planned)  # first, so that a preview that is killed knows its files again
    _write_images(survey, files, folder)
    usable = set(survey.plan.images)
    cards = [card for card in cards if card.image in usable]
    lines = [line for card in cards for line in card.lines]
    for left_over in _files_of(earlier + planned) - _files_of(lines):
        if (folder / left_over).info():
            (folder / left_over).remove()
    _write_index(folder, lines)

    summary = survey.summarise()
    summary.report()
    (folder / _PAGE).write(render_page(survey, summary, cards).encode(errors="replace"))
    return Preview(len(lines), str(folder / _INDEX), sorted(survey.plan.skipped), str(folder / _PAGE), summary)


def _name_files(survey: Survey, cards: list[Card]) -> _Files:
    """Name a PNG or an MP4 for each view, mask and reference of the cards' images, and describe them on the cards."""
    files: _Files = {}
    for number, (card, view) in enumerate((c, view) for c in cards for views in c.image.views for view in views):
        card.lines.append(line := _describe(survey.config, card.image, view))
        suffix = "mp4" if view.clip and view.clip.frames > 1 else "png"
        for field, crop in card.image.crops(view, survey.config).items():
            line[field] = name = f"images/{number:06}{'-mask' * (field == 'mask')}.{suffix}"
            files.setdefault(crop, []).append((card, name))
        for position, crop in enumerate(card.image.reference_crops(survey.reference, view, survey.config), 1):
            line.setdefault("references", []).append(name := f"images/{number:06}-reference-{position}.png")
            files.setdefault(crop, []).append((card, name))
    return files


def _write_images(survey: Survey, files: _Files, folder: Location) -> None:
    with activity.phase("drawing the preview", len(files)):
        for crop, picture in survey.decode(list(files)):
            for card, name in files[crop]:
                (folder / _poster(name)).write(_png(first_frame(picture)))
                if isinstance(picture, list) and len(picture) > 1:
                    (folder / name).write(encode_mp4(picture, survey.config.data.fps or 1))
                if crop.view == card.image.views[0][0]:
                    card.look_at(first_frame(picture), is_mask=crop.is_mask)


def _describe(config: Config, image: SourceImage, view: View) -> dict[str, Any]:
    captions, sides = image.captions(config), {"height": view.height, "width": view.width}
    line = {"source": image.source, "caption": captions[0], **sides, "repeats": image.repeats}
    line |= {"frames": view.clip.frames, "start": view.clip.start} if view.clip else {}
    return line | ({"captions": captions} if len(captions) > 1 else {})


def _poster(name: str) -> str:
    """The PNG of a clip's first frame, or an image itself."""
    return name.replace(".mp4", ".png")


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, icc_profile=None, transparency=None)  # the file's own no longer apply
    return buffer.getvalue()


def _read_index(folder: Location) -> list[dict[str, Any]]:
    """The lines of an earlier preview in the folder. The files that they name are all that a preview may replace."""
    index = folder / _INDEX
    with suppress(KeyError, RecursionError, TypeError, ValueError):
        lines = [json.loads(line) for line in index.read().splitlines()] if index.info() else []
        if all("source" in line for line in lines) and all(map(_OWN_FILE.fullmatch, _files_of(lines))):
            return lines
    raise UsageError(f"--out {folder} has a {_INDEX} that no preview wrote. Choose another.")


def _write_index(folder: Location, lines: list[dict[str, Any]]) -> None:
    (folder / _INDEX).write("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode())


def _files_of(lines: list[dict[str, Any]]) -> set[str]:
    names = {line["image"] for line in lines}
    names.update(line["mask"] for line in lines if "mask" in line)
    names.update(name for line in lines for name in line.get("references", ()))
    return names | {_poster(str(name)) for name in names}


def _check_none_foreign(folder: Location, new_files: set[str]) -> None:
    if taken := new_files & {f"images/{file.path}" for file in (folder / "images").files()}:
        raise UsageError(f"--out {folder} has {min(taken)}, which no preview wrote. Choose another.")


def _check_is_free(config: Config, folder: Location) -> None:
    is_output = f"{folder.address}/".startswith(f"{config.locate(config.output_dir).address}/")
    first_image = folder / "images/000000.png"
    if not is_output and any(would_list(config, source.path, first_image) for source in config.data.sources):
        raise UsageError(f"--out {folder} lies inside a source, where its images would be trained on. Choose another.")
    if (folder / "images").files() and not (folder / _INDEX).info():
        raise UsageError(f"--out {folder} has an `images` folder that no preview wrote. Choose another.")
    if (folder / _PAGE).info() and SIGNATURE.encode() not in (folder / _PAGE).read():
        raise UsageError(f"--out {folder} has an {_PAGE} that no preview wrote. Choose another.")
