"""An image gives the pixels that a viewer would show, however it is stored."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from tests.projects import encoded, photo
from trainer.data.buckets import Buckets
from trainer.data.images import BadImage, measure, render

UPRIGHT = photo(3, (301, 203))
GREY = UPRIGHT.convert("L")


def pixels(data, background="white"):
    facts = measure(data)
    return np.asarray(render(data, Buckets(32, 8, 4).fit(facts.height, facts.width), background), float)


def assert_shows(data, expected, tolerance=1.5, background="white"):
    assert measure(data)[:2] == expected.size[::-1]
    assert np.abs(pixels(data, background) - pixels(encoded(expected.convert("RGB")))).mean() < tolerance


def png(width, height, depth, colour_type, rows, *chunks):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        chunk(*c) for c in [(b"IHDR", header), *chunks, (b"IDAT", body), (b"IEND", b"")]
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(kind):
    pillow_heif.register_heif_opener()
    for orientation, inverse in {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 8, 7: 7, 8: 6}.items():
        stored, exif = UPRIGHT.copy(), Image.Exif()
        stored.getexif()[0x0112], exif[0x0112] = inverse, orientation
        stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(stored)))
        options = {} if kind in ("PNG", "TIFF") else {"quality": 95}
        assert_shows(encoded(stored, kind, exif=exif.tobytes(), **options), UPRIGHT, tolerance=2.5)


@pytest.mark.parametrize("kind", ["BMP", "JPEG2000", "PPM", "QOI", "TGA"])
def test_other_formats(kind):
    assert_shows(encoded(UPRIGHT, kind), UPRIGHT)


def test_modes():
    deep = np.asarray(GREY).astype(np.uint16) * 257
    assert_shows(encoded(Image.fromarray(deep)), GREY)
    assert_shows(encoded(Image.fromarray(deep), "TIFF"), GREY)
    assert_shows(encoded(Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF"), GREY)
    assert_shows(
        png(301, 203, 16, 2, [(row.astype(">u2") * 257).astype(">u2").tobytes() for row in np.asarray(UPRIGHT)]),
        UPRIGHT,
    )
    assert_shows(encoded(UPRIGHT.quantize()), UPRIGHT.quantize())
    assert_shows(encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=95), UPRIGHT)
    assert_shows(encoded(GREY.convert("1")), GREY, tolerance=3)


@pytest.mark.parametrize("background", ["white", "#336699"])
def test_alpha_in_all_its_forms_shows_the_background(background):
    is_clear = np.indices((203, 301))[1] < 150
    alpha = Image.fromarray(np.where(is_clear, 0, 255).astype(np.uint8))
    keyed = Image.fromarray(np.where(is_clear, 7, np.maximum(GREY, 8)).astype(np.uint8))
    deep_rows = np.repeat(np.asarray(keyed).astype(np.uint16) * 257, 3, axis=1).astype(">u2")
    expected = Image.composite(keyed.convert("RGB"), Image.new("RGB", GREY.size, background), alpha)
    for data in (
        encoded(Image.merge("RGBA", [keyed] * 3 + [alpha])),
        encoded(Image.merge("RGBA", [keyed] * 3 + [alpha]), "WEBP", lossless=True),
        encoded(Image.merge("LA", [keyed, alpha])),
        encoded(keyed, transparency=7),
        encoded(keyed.convert("RGB"), transparency=(7, 7, 7)),
        encoded(keyed.convert("P"), transparency=7),
        encoded(keyed.convert("P"), "GIF", transparency=7, optimize=False),
        encoded(Image.fromarray(np.asarray(keyed).astype(np.uint16) * 257), transparency=7 * 257),
        png(301, 203, 16, 2, [row.tobytes() for row in deep_rows], (b"tRNS", struct.pack(">3H", *[7 * 257] * 3))),
    ):
        assert measure(data).transparent
        assert_shows(data, expected, tolerance=0.5, background=background)


def test_the_transparent_grey_of_a_four_bit_image():
    data = png(8, 8, 4, 0, [b"\x77" * 4] * 8, (b"tRNS", b"\x00\x07"))
    assert_shows(data, Image.new("RGB", (8, 8), "red"), background="red")


def test_an_embedded_profile_is_applied_and_a_damaged_one_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert_shows(encoded(Image.merge("RGB", UPRIGHT.split()[::-1]), icc_profile=swapped), UPRIGHT)
    assert_shows(encoded(UPRIGHT, icc_profile=profile[:200]), UPRIGHT)


def test_srgb_under_any_name_is_not_converted(monkeypatch):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encoded(UPRIGHT, icc_profile=profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be")))
    assert_shows(data, UPRIGHT)
    monkeypatch.setattr(ImageCms.ImageCmsTransform, "apply", lambda *_: pytest.fail("it was converted"))
    assert_shows(data, UPRIGHT)


def test_an_image_smaller_than_its_bucket_is_enlarged_and_keeps_its_true_size():
    view = Buckets(32, 8, 4).fit(*measure(data := encoded(Image.new("RGB", (3, 2), "red")))[:2])
    assert (view.original_height, view.original_width) == (2, 3)
    assert render(data, view, "white").getcolors() == [(view.height * view.width, (255, 0, 0))]


@pytest.mark.parametrize("side", [16385, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadImage, match="more than the limit of 268,435,456 pixels"):
        measure(png(side, side, 8, 0, []))
