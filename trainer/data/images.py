"""Decoding an image file into the upright, cropped pixels that a viewer would show."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import IO, NamedTuple

import PIL
from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError

from trainer.base.errors import SteadyTuneError
from trainer.data.buckets import View
from trainer.data.colour import to_srgb
from trainer.data.references import ReferenceView

PIXELS_VERSION = 1
"""Part of every latent's cache key. Increase it when the same file would decode to different pixels."""

MAX_PIXELS = 16384**2
MAX_SIDE = 65_535
MAX_IMAGE_BYTES = 1 << 30
_HUGE_PIXELS = 8192**2
_one_huge_image = threading.Lock()  # each takes up to 2 GB, and 16 threads may be decoding

_EXTENSIONS_BY_FORMAT = {
    "JPEG": "jpg jpeg jpe jfif mpo",
    "PNG": "png apng",
    "WEBP": "webp",
    "AVIF": "avif",
    "HEIF": "heic heif hif",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tif tiff",
    "JPEG2000": "jp2 j2k",
    "PPM": "ppm pgm pbm pnm",
    "QOI": "qoi",
    "TGA": "tga",
    "JXL": "jxl",  # Pillow may not support it; listed so that such files are reported, not ignored
}
IMAGE_EXTENSIONS = frozenset(" ".join(_EXTENSIONS_BY_FORMAT.values()).split())

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_FAR_EDGE_TO_LEFT, _FAR_EDGE_TO_TOP = (2, 3, 6, 7), (3, 4, 7, 8)


class BadImage(ValueError):
    """The file cannot be used. The message says why."""


class MissingDecoder(BadImage):
    """The file may be sound, but an extra that reads its format is not installed."""


class ImageFacts(NamedTuple):
    height: int
    width: int
    transparent: bool
    seconds: float = 0
    """The length of a video or an animation that is read as one. 0 for a still."""
    is_hdr: bool = False


def measure(data: bytes) -> ImageFacts:
    """The image's size after EXIF rotation and whether it has transparency, from the header alone."""
    with opened(data) as image:
        width, height = image.size[::-1] if _orientation(image, data) in _SIDEWAYS else image.size
        return ImageFacts(height, width, image.has_transparency_data)


def render(data: bytes, view: View | ReferenceView, background: str) -> Image.Image:
    """Exactly the RGB pixels that the VAE gets."""
    scaled_height, scaled_width = view.scaled_size
    with opened(data) as image:
        orientation = _orientation(image, data)
        sideways = orientation in _SIDEWAYS
        # JPEG can decode at 1/2, 1/4 or 1/8 of its size, much faster. Twice the target keeps the result sharp.
        rows, columns = round(2 * scaled_height), round(2 * scaled_width)
        wanted = (rows, columns) if sideways else (columns, rows)
        draft = image.draft(None, wanted) if image.format in ("JPEG", "MPO") else None
        picture = to_srgb(image, background)
        if picture is not image:
            image.close()  # frees its pixels
        width, height = draft[1][2:] if draft else picture.size
        if orientation in _TO_UPRIGHT:
            picture = picture.transpose(_TO_UPRIGHT[orientation])
        if sideways:
            width, height = height, width
        # A reduced JPEG is rounded up to whole pixels, so its last row and column reach past the image.
        origin_x = picture.width - width if orientation in _FAR_EDGE_TO_LEFT else 0
        origin_y = picture.height - height if orientation in _FAR_EDGE_TO_TOP else 0
        box = (
            origin_x + width * view.crop_left / scaled_width,
            origin_y + height * view.crop_top / scaled_height,
            min(origin_x + width * (view.crop_left + view.width) / scaled_width, picture.width),
            min(origin_y + height * (view.crop_top + view.height) / scaled_height, picture.height),
        )
        picture = picture.resize((view.width, view.height), Image.Resampling.LANCZOS, box)
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flipped else picture


def render_mask(data: bytes, view: View | ReferenceView, *, is_alpha: bool) -> Image.Image:
    """A greyscale mask aligned with `render`'s pixels."""
    return as_mask(render(data, view, "black"), render(data, view, "white") if is_alpha else None)


def as_mask(on_black: Image.Image, on_white: Image.Image | None = None) -> Image.Image:
    """A picture's brightness, or its alpha if it is also given on white."""
    return (ImageChops.invert(ImageChops.difference(on_white, on_black)) if on_white else on_black).convert("L")


def is_image(file: IO[bytes]) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    try:
        Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        return False
    except SteadyTuneError:  # the storage's
        raise
    except Exception:  # which `opened` explains
        return True
    finally:
        file.seek(0)
    return True


def check_file_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"the file is over the limit of {MAX_IMAGE_BYTES >> 30} GiB")


def check_sides(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise BadImage(f"it is {width:,} x {height:,} pixels, and a side may have at most {MAX_SIDE:,}")


@cache
def decoder_signature() -> str:
    """A signature of the decoders, which changes when an unreadable file might have become readable."""
    video = [metadata.version("av")] if find_spec("av") else []
    return " ".join([str(PIXELS_VERSION), PIL.__version__, *_formats(), *video])


@cache
def _formats() -> list[str]:
    # An explicit list, because Pillow would hand some formats to outside programs.
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return [name for name in _EXTENSIONS_BY_FORMAT if name in Image.OPEN]


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """The image, of which any failure to decode inside the block is a BadImage."""
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(too_large)
        check_sides(image.height, image.width)
        if image.format == "PNG" and image.mode == "L":
            _scale_grey_key(image, bits=data[24])
        with _one_huge_image if image.width * image.height > _HUGE_PIXELS else nullcontext(), closing(image):
            yield image
    except BadImage:
        raise
    except MemoryError:  # not the file's fault, so the next run tries it again
        raise OSError("there is not enough memory to decode it; scale it down, or free some") from None
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except UnidentifiedImageError:
        raise why_unidentified(data) from None
    except Exception as error:  # Pillow's decoders raise every kind of error on a damaged file
        raise BadImage(f"the image is damaged: {error}") from None


def _scale_grey_key(image: Image.Image, bits: int) -> None:
    """Pillow scales 2-bit and 4-bit greys to 8 bits, but not the grey that stands for transparent."""
    if image.info.get("transparency", 256) < 2**bits:
        image.info["transparency"] *= 255 // (2**bits - 1)


def why_unidentified(data: bytes, otherwise: str = "it is not an image in a supported format") -> BadImage:
    """The error for a file that no decoder recognises, from its first bytes."""
    if not data:
        return BadImage("the file is empty")
    if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in _formats():
        return MissingDecoder('it is HEIC, which needs `pip install pillow-heif` (the extra "heic")')
    if data.startswith(b"version https://git-lfs"):
        return BadImage("it is a Git LFS pointer; run `git lfs pull`")
    if data.lstrip()[:1] == b"<":
        return BadImage("it is a web page or other markup, not an image")
    return BadImage(otherwise)


def _orientation(image: Image.Image, data: bytes) -> int:
    if image.format == "TIFF":  # Pillow turns these upright by itself
        return 1
    # To look for EXIF in a PNG, Pillow decodes the whole image. Searching the bytes is far cheaper.
    if image.format == "PNG" and not any(sign in data for sign in (b"eXIf", b"type exif", b"tiff:Orientation")):
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError):  # viewers show an image with damaged EXIF as it is stored
        return 1
