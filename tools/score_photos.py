"""Checks the scores of `steadytune compare` on real photos: `python -m tools.score_photos FOLDER`.

FOLDER has a subfolder of JPEGs for each subject. The command fails unless every photo is most like its own subject.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from trainer.base.devices import CPU
from trainer.commands.compare.scores import DEFAULT_MODEL, NEAR_COPY, Embedder, score


def _recompressed(photo: Image.Image) -> Image.Image:
    photo.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file)


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG of quality 30": _recompressed,
    "blurred": lambda photo: photo.filter(ImageFilter.GaussianBlur(photo.width / 256)),
    "mirrored": ImageOps.mirror,
    "cropped by a tenth": lambda photo: ImageOps.crop(photo, photo.width // 20),
    "a fifth brighter": lambda photo: ImageEnhance.Brightness(photo).enhance(1.2),
}


def main(folder: Path) -> bool:
    files, embedder = sorted(folder.glob("*/*.jpg")), Embedder(DEFAULT_MODEL)
    photos = [ImageOps.fit(Image.open(file).convert("RGB"), (512, 512)) for file in files]
    embeddings, own, others, nearest = embedder.embed(photos, CPU), [], [], []
    for file, embedding in zip(files, embeddings, strict=True):
        subjects = {other.parent for other in files}
        rest = {s: embeddings[[other.parent == s and other != file for other in files]] for s in subjects}
        scores = {subject: score(embedding[None], rows) for subject, rows in rest.items()}
        own.append((mine := scores.pop(file.parent)).likeness)
        others.append(max(theirs.likeness for theirs in scores.values()))
        nearest.append(mine.nearest[0][0])
    right = sum(mine > theirs for mine, theirs in zip(own, others, strict=True))
    print(f"{right} of {len(files)} photos are most like the other photos of their own subject")
    rows = {"Likeness to its own subject": own, "To the closest other subject": others, "Nearest other shot": nearest}
    for name, change in COPIES.items():
        rows[f"Copy, {name}"] = (embedder.embed(map(change, photos), CPU) * embeddings).sum(1).tolist()
    for name, values in rows.items():
        low, middle, high = torch.tensor(values).quantile(torch.tensor([0, 0.5, 1])).tolist()
        print(f"{name}: {middle:.2f} ({low:.2f} to {high:.2f}); {sum(v >= NEAR_COPY for v in values)} from {NEAR_COPY}")
    return right == len(files)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
