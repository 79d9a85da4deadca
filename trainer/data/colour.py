"""Converting any of Pillow's modes to opaque 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms, ImageColor

_HIGH_DEPTH_GREY = ("I", "I;16", "I;16B", "I;16L", "F")
_STRIP_PIXELS = 1 << 20


def to_srgb(image: Image.Image, background: str) -> Image.Image:
    """Converts strip by strip, since each of the steps makes a copy."""
    profile = image.info.get("icc_profile")
    if image.mode == "RGB" and not image.has_transparency_data and not (profile and _transform_to_srgb(profile, "RGB")):
        return image
    if _has_16_bit_colour_key(image):
        image.info["transparency"] = tuple(channel >> 8 for channel in image.info["transparency"])
    rows = max(_STRIP_PIXELS // image.width, 1)
    boxes = [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]
    brightest = np.max([np.asarray(image.crop(box)).max() for box in boxes]) if image.mode in _HIGH_DEPTH_GREY else None
    picture = Image.new("RGB", image.size, None)
    for box in boxes:
        strip = image.crop(box) if brightest is None else _grey_to_8_bits(image.crop(box), brightest)
        picture.paste(_strip_to_srgb(strip, profile, background), box)
    return picture


def _strip_to_srgb(image: Image.Image, profile: bytes | None, background: str) -> Image.Image:
    is_grey = image.mode in ("1", "L", "LA")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("CMYK", "LAB"):
        image = _in_mode(image, "L" if is_grey else "RGB")
    transform = _transform_to_srgb(profile, image.mode) if profile else None
    colours = transform.apply(image) if transform else _in_mode(image, "RGB")
    if alpha is None:
        return colours
    return Image.composite(colours, Image.new("RGB", colours.size, ImageColor.getrgb(background)[:3]), alpha)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _grey_to_8_bits(image: Image.Image, brightest: float) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns nearly every 16-bit image white.
    values = np.asarray(image)
    if image.mode == "F":
        white = next((level for level in (1, 255) if brightest <= level * 1.01), 65535)
    else:
        white = 65535 if brightest <= 65535 else 2**31 - 1
    grey = Image.fromarray((values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if (key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != key))
    return grey


def _has_16_bit_colour_key(image: Image.Image) -> bool:
    """Pillow cuts a 16-bit PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    key = image.info.get("transparency")
    return image.mode == "RGB" and isinstance(key, tuple) and max(key) > 255


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        flags = ImageCms.Flags.NOCACHE  # lets threads share the transform
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or for another mode
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is sRGB under another name. Converting it would take as long as the decoding."""
    colours = np.array([list(product(range(0, 256, 15), repeat=3))], np.uint8)
    return bool(np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max() <= 1)
