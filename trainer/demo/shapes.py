"""Coloured shapes on white, with captions."""

import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 32
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square", "triangle")
_COPIES = 20
_OVERSAMPLING = 4  # for smooth edges


def prompt(colour: str, shape: str) -> str:
    return f"a {colour} {shape}"


def draw_shape(colour: str, shape: str, rng: random.Random) -> Image.Image:
    side = SIZE * _OVERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    draw, fill = ImageDraw.Draw(image), COLOURS[colour]
    radius = side * rng.uniform(0.3, 0.36)
    x, y = (side * rng.uniform(0.46, 0.54) for _ in range(2))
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
        draw_shape(colour, shape, rng).save(file)
        file.with_suffix(".txt").write_text(prompt(colour, shape))
