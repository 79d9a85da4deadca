"""Scoring pictures by the cosines between their DINOv2 embeddings, as DreamBooth does (Ruiz et al. 2023, sec. 4.1)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from trainer.base import activity
from trainer.base.concurrency import batched
from trainer.base.errors import UsageError
from trainer.families.inputs.latents import to_pixels
from trainer.families.loading.repository import Repository

DEFAULT_MODEL = "facebook/dinov2-small"
NEAR_COPY = 0.95
"""The cosine from which a picture counts as a copy. docs/status.md has those of copies and of other shots."""

_SIDE, _BATCH = 224, 16
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class Embedder:
    def __init__(self, path: str) -> None:
        """Downloads the model, so that its absence shows before any picture is generated."""
        from transformers import Dinov2Model

        repository = Repository(path, "--score-model", first="config.json")
        try:
            folder = repository.fetch(["config.json", "model.safetensors"])[0].parent
            self._model, report = Dinov2Model.from_pretrained(folder, output_loading_info=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"--score-model: cannot load {path} as a DINOv2 model. {error}") from None
        if report["missing_keys"]:
            raise UsageError(f"--score-model: {path} is not a DINOv2 model.")

    @torch.no_grad()
    def embed(self, pictures: Iterable[Image.Image], device: torch.device) -> Tensor:
        """(pictures, width), each of length 1. A picture is seen whole, squeezed into a square."""
        model, rows = self._model.to(device), []
        squares = (picture.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC) for picture in pictures)
        mean, std = torch.tensor([_MEAN, _STD], device=device).view(2, 3, 1, 1)
        for batch in batched(squares, _BATCH):
            rows.append(model(((to_pixels(batch, device) + 1) / 2 - mean) / std).pooler_output.cpu())
            activity.current().advance(len(batch))
        return torch.nn.functional.normalize(torch.cat(rows), dim=1)


class Scores(NamedTuple):
    """Those of one row's pictures."""

    likeness: float
    """The mean cosine between a picture and a training image."""
    diversity: float | None
    nearest: list[tuple[float, int]]
    """For each picture, its highest cosine with a training image, and that image's number."""

    @property
    def copies(self) -> int:
        return sum(cosine >= NEAR_COPY for cosine, _ in self.nearest)


def score(pictures: Tensor, training: Tensor) -> Scores:
    cosines = pictures @ training.T
    nearest = zip(*(column.tolist() for column in cosines.max(dim=1)), strict=True)
    return Scores(cosines.mean().item(), diversity_of(pictures), list(nearest))


def diversity_of(embeddings: Tensor) -> float | None:
    """One minus the mean cosine between two different pictures. None if there is only one."""
    if (number := len(embeddings)) < 2:
        return None
    return 1 - ((embeddings @ embeddings.T).sum().item() - number) / (number * (number - 1))
