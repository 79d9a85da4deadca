"""A picture of what the demo's model has learnt."""

import io
import random
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from PIL import Image, ImageDraw

from trainer.base import activity
from trainer.demo.shapes import COLOURS, SHAPES, SIZE, Edit, prompt

_SEEDS = 2
_TILE, _LABEL, _GAP = 128, 24, 10


def generate_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    """A row for each colour, and columns for each shape."""
    prompts = [prompt(colour, shape) for colour, shape, _ in product(COLOURS, SHAPES, range(_SEEDS))]
    pipeline.set_progress_bar_config(disable=True)
    with activity.phase("sampling"):
        # No guidance: the demo never trains on the empty prompt.
        noise = torch.Generator().manual_seed(0)
        settings = {"height": SIZE, "width": SIZE} | ({"max_sequence_length": max_tokens} if max_tokens else {})
        images = pipeline(prompts, num_inference_steps=20, guidance_scale=1, generator=noise, **settings).images
    return as_grid(prompts, images)


def generate_edit_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    """Shapes that were not trained on, each followed by its edit."""
    rng = random.Random(2)
    edits = [Edit.draw(rng) for _ in range(len(COLOURS) * len(SHAPES))]
    labels = [label for edit in edits for label in ("reference", edit.instruction)]
    pairs = zip((edit.before for edit in edits), apply_edits(pipeline, edits, max_tokens), strict=True)
    return as_grid(labels, [image for pair in pairs for image in pair])


def apply_edits(pipeline: Any, edits: Sequence[Edit], max_tokens: int | None) -> list[Image.Image]:
    pipeline.set_progress_bar_config(disable=True)
    # Without the last two, Kontext's pipeline would scale the result and the reference to a megapixel.
    size = {"height": SIZE, "width": SIZE, "max_area": SIZE**2, "_auto_resize": False}
    settings = {"num_inference_steps": 20, "guidance_scale": 1, "max_sequence_length": max_tokens or 512}
    with activity.phase("sampling"):
        given = {"image": [edit.before for edit in edits], "prompt": [edit.instruction for edit in edits]}
        return pipeline(**given, generator=torch.Generator().manual_seed(0), **size, **settings).images


def as_grid(labels: Sequence[str], images: Sequence[Image.Image]) -> bytes:
    columns, cell_width, cell_height = len(SHAPES) * _SEEDS, _TILE + _GAP, _TILE + _LABEL + _GAP
    grid = Image.new("RGB", (columns * cell_width + _GAP, len(COLOURS) * cell_height + _GAP), "#e8e8e8")
    draw = ImageDraw.Draw(grid)
    for number, (text, image) in enumerate(zip(labels, images, strict=True)):
        x, y = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        grid.paste(image.resize((_TILE, _TILE), Image.Resampling.BICUBIC), (x, y))
        draw.text((x + _TILE / 2, y + _TILE + _LABEL / 2), text, fill="black", anchor="mm", font_size=14)
    png = io.BytesIO()
    grid.save(png, "PNG")
    return png.getvalue()
