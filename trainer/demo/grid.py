"""A picture of what the demo's model has learnt: a row for each colour, and columns for each shape."""

import io
from itertools import product
from typing import Any

import torch
from PIL import Image, ImageDraw

from trainer import activity
from trainer.demo.shapes import COLOURS, SHAPES, SIZE, prompt

_SEEDS = 2
_TILE, _LABEL, _GAP = 128, 24, 10


def generate_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    prompts = [prompt(colour, shape) for colour, shape, _ in product(COLOURS, SHAPES, range(_SEEDS))]
    pipeline.set_progress_bar_config(disable=True)
    with activity.phase("sampling"):
        # No guidance: the demo never trains on the empty prompt.
        noise = torch.Generator().manual_seed(0)
        settings = {"height": SIZE, "width": SIZE} | ({"max_sequence_length": max_tokens} if max_tokens else {})
        images = pipeline(prompts, num_inference_steps=20, guidance_scale=1, generator=noise, **settings).images

    columns, cell_width, cell_height = len(SHAPES) * _SEEDS, _TILE + _GAP, _TILE + _LABEL + _GAP
    grid = Image.new("RGB", (columns * cell_width + _GAP, len(COLOURS) * cell_height + _GAP), "#e8e8e8")
    draw = ImageDraw.Draw(grid)
    for number, (text, image) in enumerate(zip(prompts, images, strict=True)):
        x, y = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        grid.paste(image.resize((_TILE, _TILE), Image.Resampling.BICUBIC), (x, y))
        draw.text((x + _TILE / 2, y + _TILE + _LABEL / 2), text, fill="black", anchor="mm", font_size=14)
    png = io.BytesIO()
    grid.save(png, "PNG")
    return png.getvalue()
