"""`steadytune preview`: each image and caption exactly as the encoders get it."""

import io
import json
import re
from dataclasses import dataclass

from PIL import Image

from trainer import activity
from trainer.cache.build import planning
from trainer.cache.build.pixels import Crop, reading_threads, render_all
from trainer.config import Config
from trainer.data.sources.finding import would_list
from trainer.errors import UsageError
from trainer.families import open_family
from trainer.inspection.survey import survey
from trainer.results import Skipped
from trainer.storage import Location

_OWN_FILE = re.compile(r"images/\d{6,}(-mask)?\.png")


@dataclass(frozen=True)
class Preview:
    samples: int
    index: str
    skipped: list[Skipped]


def write_preview(config: Config, out: str, limit: int | None) -> Preview:
    folder = config.locate(out)
    _check_outside_sources(config, folder)
    plan = survey(config, open_family(config.model))
    total = len(plan.images)
    shown = min(limit or total, total)
    sources = [plan.images[number * total // shown] for number in range(shown)]
    owners: dict[Crop, list[tuple[int, planning.SourceImage]]] = {}
    for number, (source, view) in enumerate((s, view) for s in sources for views in s.views for view in views):
        for crop in source.crops(view, config).values():
            owners.setdefault(crop, []).append((number, source))

    lines: dict[int, dict[str, object]] = {}
    threads = reading_threads(config, ranks_on_host=1)
    (folder / "samples.jsonl").write(b"")  # marks the folder as a preview's
    with activity.phase("drawing the preview", len(owners)) as phase:
        for crop, image in render_all(list(owners), config, threads=threads, ahead=2 * threads):
            for number, source in owners[crop]:
                if not isinstance(image, Image.Image):
                    plan.skipped.append(Skipped(source.source, str(image)))
                elif crop.use == "pixels":
                    lines[number] = _describe(config, source, image) | {"image": f"images/{len(lines):06}.png"}
                    (folder / str(lines[number]["image"])).write(_png(image))
                elif line := lines.get(number):
                    line["mask"] = name = str(line["image"]).replace(".png", "-mask.png")
                    (folder / name).write(_png(image))
            phase.advance()
    index = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines.values())
    (folder / "samples.jsonl").write(index.encode())
    written = {line.get(kind) for line in lines.values() for kind in ("image", "mask")}
    plan.skipped = list(set(plan.skipped))  # each view of a damaged image has failed
    for left_over in {f"images/{file.path}" for file in (folder / "images").files()} - written:
        if _OWN_FILE.fullmatch(left_over):
            (folder / left_over).remove()
    planning.report(plan)
    return Preview(len(lines), str(folder / "samples.jsonl"), sorted(plan.skipped))


def _describe(config: Config, source: planning.SourceImage, image: Image.Image) -> dict[str, object]:
    captions = source.captions(config)
    line = {"source": source.source, "caption": captions[0], "height": image.height, "width": image.width}
    return line | {"repeats": source.repeats} | ({"captions": captions} if len(captions) > 1 else {})


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, icc_profile=None, transparency=None)  # the file's own no longer apply
    return buffer.getvalue()


def _check_outside_sources(config: Config, folder: Location) -> None:
    is_output = f"{folder.address}/".startswith(f"{config.locate(config.output_dir).address}/")
    first_image = folder / "images/000000.png"
    if not is_output and any(would_list(config, source.path, first_image) for source in config.data.sources):
        raise UsageError(f"--out {folder} lies inside a source, where its images would be trained on. Choose another.")
    if (folder / "images").files() and not (folder / "samples.jsonl").info():
        raise UsageError(f"--out {folder} has an `images` folder that no preview wrote. Choose another.")
