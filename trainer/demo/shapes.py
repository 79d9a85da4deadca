"""Coloured shapes on white, with captions, and pairs in which one is recoloured."""

import random
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image, ImageDraw

SIZE = 32
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square", "triangle")
_COPIES, _EDITS = 20, 1000
_OVERSAMPLING = 4  # for smooth edges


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
        (old, new), shape, place = rng.sample(list(COLOURS), 2), rng.choice(SHAPES), Place.anywhere(rng)
        return cls(draw_shape(old, shape, place), f"make it {new}", draw_shape(new, shape, place))


def draw_shape(colour: str, shape: str, place: Place) -> Image.Image:
    side = SIZE * _OVERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    draw, fill = ImageDraw.Draw(image), COLOURS[colour]
    radius, x, y = (side * share for share in place)
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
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
