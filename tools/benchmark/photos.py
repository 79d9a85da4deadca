"""The benchmark's images and clips, and how faithfully they are decoded."""

import io
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.data.buckets import Buckets
from trainer.data.clips.mp4 import encode_mp4
from trainer.data.images import measure, render

_SIDE, _CLIP_SIDE = 1280, 256


def write_photos(folder: Path, originals: Path | None, count: int) -> Path:
    """Write `count` JPEGs, cycling through `originals` or else synthetic, in the layout that every candidate reads."""
    found = sorted(file for file in originals.rglob("*") if file.suffix in (".jpg", ".jpeg")) if originals else []
    if originals and not found:
        raise SystemExit(f"{originals} has no JPEG files.")
    # A number after the end of the JPEG data makes each copy a different file to any cache.
    copies = (
        found[n % len(found)].read_bytes() + b"%d" % n if found else _synthetic(n, _SIDE, _SIDE) for n in range(count)
    )
    return _write(folder, list(copies))


def write_clips(folder: Path, count: int, frames: int) -> Path:
    """Write `count` MP4s, each a pan across a synthetic photo."""

    def clip(seed: int) -> bytes:
        with Image.open(io.BytesIO(_synthetic(seed, _CLIP_SIDE, _CLIP_SIDE + frames))) as photo:
            return encode_mp4([photo.crop((left, 0, left + _CLIP_SIDE, _CLIP_SIDE)) for left in range(frames)], fps=16)

    return _write(folder, list(map(clip, range(count))), "mp4")


def write_shapes(folder: Path, buckets: Buckets, number: int, each: int) -> Path:
    """Write `each` images for each of the `number` squarest buckets."""
    views = [buckets.fit(round(1000 * 2 ** (power / 64)), 1000) for power in sorted(range(-128, 129), key=abs)]
    shapes = list(dict.fromkeys((view.height, view.width) for view in views))[:number]
    return _write(folder, [_synthetic(seed, *shape) for seed, shape in enumerate(shapes * each)])


def lowest_psnr(folder: Path, resolution: int) -> float:
    """The lowest PSNR in dB of the VAE's input, against the same crop of a full-size decode."""

    def psnr(data: bytes) -> float:
        view, whole = Buckets(resolution, 64, 1).fit(*measure(data)[:2]), io.BytesIO()
        with Image.open(io.BytesIO(data)) as image:
            image.save(whole, "PNG", compress_level=0, exif=image.getexif(), icc_profile=image.info.get("icc_profile"))
        ours, full = (np.array(render(file, view, "white"), float) for file in (data, whole.getvalue()))
        error = np.square(ours - full).mean()
        return 10 * math.log10(255**2 / error) if error else math.inf

    return min(psnr(file.read_bytes()) for file in folder.glob("*.jpg"))


def _synthetic(seed: int, height: int, width: int) -> bytes:
    """A synthetic JPEG with detail at every scale, as a photo has."""
    random, file = np.random.default_rng(seed), io.BytesIO()
    layers = (Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 32, 256))
    scaled = [np.array(layer.resize((width, height), Image.Resampling.BICUBIC)) for layer in layers]
    Image.fromarray(np.average(scaled, axis=0, weights=(6, 3, 1)).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def _write(folder: Path, files: Sequence[bytes], suffix: str = "jpg") -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (folder / "metadata.jsonl").open("w") as captions:
        for number, data in enumerate(files):
            (folder / f"{number}.{suffix}").write_bytes(data)
            row = {"file_name": f"{number}.{suffix}", "text": "a photo " * (number % 30) + str(number)}
            print(json.dumps(row), file=captions)
    return folder
