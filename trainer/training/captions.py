"""Encoding captions in each step."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from trainer.cache.keys import Precisions
from trainer.families.base import DTYPES, Family, Tensors, Text

log = logging.getLogger(__name__)


class LiveCaptions:
    """For a cache that holds only their text. Gives what it would have held."""

    def __init__(self, family: Family, precisions: Precisions, device: torch.device) -> None:
        log.info("The cache holds no encoded captions (cache.captions), so each step encodes its own")
        self._family, self._stored = family, DTYPES[precisions.stored_text]
        self._pipeline = family.load_text_pipeline(DTYPES[precisions.text_encoder], device)

    @torch.no_grad()
    def encode(self, captions: list[str]) -> list[Tensors]:
        text = self._family.encode_text(self._pipeline, captions)
        return [{name: rows[row].to(self._stored) for name, rows in text.items()} for row in range(len(captions))]


class TrainedCaptions:
    """Encodes with text encoders that are being trained, so only inside a pass."""

    def __init__(self, family: Family, encoders: Mapping[str, nn.Module], *, drops: bool) -> None:
        tokenizers = {name: family.load(name) for name in family.text_components if name not in encoders}
        self._family, self._pipeline, self._drops = family, family.assemble({**tokenizers, **encoders}), drops

    def encode(self, captions: Sequence[str | None]) -> Text:
        """None stands for a caption that is dropped."""
        text = self._family.encode_text(self._pipeline, [caption or "" for caption in captions])
        if not self._drops:
            return text
        # Whether or not this micro-batch has any: every rank must run the same layers, and give each a gradient.
        dropped, unconditional = torch.tensor([caption is None for caption in captions]), self.unconditional()
        return {
            name: torch.where(dropped.to(rows.device).view(-1, *[1] * (rows.ndim - 1)), unconditional[name], rows)
            for name, rows in text.items()
        }

    def unconditional(self) -> Text:
        return self._family.encode_unconditional(self._pipeline)
