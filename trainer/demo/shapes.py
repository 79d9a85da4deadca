"""The demo's images: coloured shapes on white, pairs in which one is recoloured, and grids of what was learnt."""

import io
import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL import Image, ImageDraw

from trainer.base import activity

SIZE = 32
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square", "triangle")
SAMPLING = {"height": SIZE, "width": SIZE, "num_inference_steps": 20, "guidance_scale": 1}
"""The arguments of every demo's pipeline. It does not guide, since no demo trains on the empty prompt."""

_COPIES = 20  # of each colour and shape
_EDITS = 1000
_OVERSAMPLING = 4  # for smooth edges
_SEEDS = 2  # of each prompt in the grid
_TILE_PIXELS = 128
_LABEL_PIXELS = 24
_GAP_PIXELS = 10


def prompt(colour: str, shape: str) -> str:
    return f"a {colour} {shape}"


class Place(NamedTuple):
    """A shape's radius and centre, as shares of the image's side."""

    radius: float
    x: float
    y: float

    @classmethod
    def central(cls, rng: random.Random) -> Self:
        return cls(rng.uniform(0.3, 0.36), rng.uniform(0.46, 0.54), rng.uniform(0.46, 0.54))

    @classmethod
    def anywhere(cls, rng: random.Random) -> Self:
        radius = rng.uniform(0.2, 0.3)
        return cls(radius, rng.uniform(radius, 1 - radius), rng.uniform(radius, 1 - radius))


class Edit(NamedTuple):
    before: Image.Image
    instruction: str
    after: Image.Image

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        """A shape, and the same shape in another colour."""
        old, new = rng.sample(list(COLOURS), 2)
        shape = rng.choice(SHAPES)
        place = Place.anywhere(rng)
        return cls(draw_shape(old, shape, place), f"make it {new}", draw_shape(new, shape, place))


def draw_shape(colour: str, shape: str, place: Place) -> Image.Image:
    side = SIZE * _OVERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(image)
    fill = COLOURS[colour]
    radius, x, y = (side * share for share in place)
    left, right = x - radius, x + radius
    top, bottom = y - radius, y + radius
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), fill)
    else:
        draw.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    return image.reduce(_OVERSAMPLING)


def write_shapes(folder: Path) -> None:
    rng = random.Random(0)
    for colour, shape, copy in product(COLOURS, SHAPES, range(_COPIES)):
        file = folder / f"{colour}-{shape}-{copy:02}.png"
        draw_shape(colour, shape, Place.central(rng)).save(file)
        file.with_suffix(".txt").write_text(prompt(colour, shape))


def write_edits(folder: Path) -> None:
    rng = random.Random(0)
    for number in range(_EDITS):
        before, instruction, after = Edit.draw(rng)
        before.save(folder / f"{number:04}.before.png")
        after.save(folder / f"{number:04}.png")
        (folder / f"{number:04}.txt").write_text(instruction)


def generate_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    """A PNG of generated shapes, with a row for each colour and two columns for each shape."""
    prompts = [prompt(colour, shape) for colour, shape, _ in product(COLOURS, SHAPES, range(_SEEDS))]
    length = {"max_sequence_length": max_tokens} if max_tokens else {}
    pipeline.set_progress_bar_config(disable=True)
    with activity.phase("sampling"):
        images = pipeline(prompts, generator=torch.Generator().manual_seed(0), **SAMPLING, **length).images
    return as_grid(prompts, images)


def generate_edit_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    """A PNG of shapes that were not trained on, each followed by the model's edit of it."""
    rng = random.Random(2)
    edits = [Edit.draw(rng) for _ in range(len(COLOURS) * len(SHAPES))]
    labels = []
    images = []
    for edit, result in zip(edits, apply_edits(pipeline, edits, max_tokens), strict=True):
        labels += ["reference", edit.instruction]
        images += [edit.before, result]
    return as_grid(labels, images)


def apply_edits(pipeline: Any, edits: Sequence[Edit], max_tokens: int | None) -> list[Image.Image]:
    """What a Kontext pipeline makes of each edit's first image and instruction."""
    pipeline.set_progress_bar_config(disable=True)
    with activity.phase("sampling"):
        return pipeline(
            image=[edit.before for edit in edits],
            prompt=[edit.instruction for edit in edits],
            generator=torch.Generator().manual_seed(0),
            max_sequence_length=max_tokens or 512,
            # Without these two, the pipeline would scale the result and the reference to a megapixel.
            max_area=SIZE**2,
            _auto_resize=False,
            **SAMPLING,
        ).images


def as_grid(labels: Sequence[str], images: Sequence[Image.Image]) -> bytes:
    """A PNG of 24 enlarged images in four rows, each above its label."""
    columns = len(SHAPES) * _SEEDS
    cell_width = _TILE_PIXELS + _GAP_PIXELS
    cell_height = _TILE_PIXELS + _LABEL_PIXELS + _GAP_PIXELS
    grid = Image.new("RGB", (columns * cell_width + _GAP_PIXELS, len(COLOURS) * cell_height + _GAP_PIXELS), "#e8e8e8")
    draw = ImageDraw.Draw(grid)
    for number, (label, image) in enumerate(zip(labels, images, strict=True)):
        row, column = divmod(number, columns)
        left = _GAP_PIXELS + column * cell_width
        top = _GAP_PIXELS + row * cell_height
        grid.paste(image.resize((_TILE_PIXELS, _TILE_PIXELS), Image.Resampling.BICUBIC), (left, top))
        label_centre = (left + _TILE_PIXELS / 2, top + _TILE_PIXELS + _LABEL_PIXELS / 2)
        draw.text(label_centre, label, fill="black", anchor="mm", font_size=14)
    png = io.BytesIO()
    grid.save(png, "PNG")
    return png.getvalue()
