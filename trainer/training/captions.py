"""Encoding captions in each step, for a cache that holds only their text."""

import logging

import torch

from trainer.cache.keys import Precisions
from trainer.families.base import DTYPES, Family, Tensors

log = logging.getLogger(__name__)


class LiveCaptions:
    """Gives what the cache would have held."""

    def __init__(self, family: Family, precisions: Precisions, device: torch.device) -> None:
        log.info("The cache holds no encoded captions (cache.captions), so each step encodes its own")
        self._family, self._stored = family, DTYPES[precisions.stored_text]
        self._pipeline = family.load_text_pipeline(DTYPES[precisions.text_encoder], device)

    @torch.no_grad()
    def encode(self, captions: list[str]) -> list[Tensors]:
        text = self._family.encode_text(self._pipeline, captions)
        return [{name: rows[row].to(self._stored) for name, rows in text.items()} for row in range(len(captions))]
