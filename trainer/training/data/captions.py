"""Encoding captions in each step."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from trainer.cache.reader import CacheReader
from trainer.families import Family
from trainer.families.inputs import DTYPES, Rows, map_tensors
from trainer.families.inputs.text import Text

log = logging.getLogger(__name__)


class LiveCaptions:
    """Encodes captions for a cache that holds only their text, into the embeddings that it would have held."""

    def __init__(self, text: Text, reader: CacheReader, device: torch.device) -> None:
        log.info("The cache holds no encoded captions (cache.captions), so each step encodes its own")
        precisions = reader.manifest.marker.recipe.inputs[text.name].precisions
        self._text, self._stored = text, DTYPES[precisions.stored]
        self._pipeline = text.load(DTYPES[precisions.encoder], device)
        self._unconditional = map_tensors(reader.prompt(None), lambda tensor: tensor.to(device))

    @torch.no_grad()
    def encode(self, captions: Sequence[str], dropped: Sequence[bool]) -> Rows:
        encoded = self._text.encode(self._pipeline, captions)
        entries = [{name: rows[row].to(self._stored) for name, rows in encoded.items()} for row in range(len(captions))]
        kept = [self._unconditional if drop else entry for entry, drop in zip(entries, dropped, strict=True)]
        return self._text.collate(kept)


class TrainedCaptions:
    """Encodes captions with text encoders that are being trained. Call it only inside the strategy's forward pass."""

    def __init__(self, family: Family, text: Text, encoders: Mapping[str, nn.Module], *, drops: bool) -> None:
        tokenizers = {name: family.components.load(name) for name in text.encoders if name not in encoders}
        self._text, self._pipeline, self._drops = text, family.components.assemble({**tokenizers, **encoders}), drops

    def encode(self, captions: Sequence[str], dropped: Sequence[bool]) -> Rows:
        text = self._text.encode(self._pipeline, ["" if drop else c for c, drop in zip(captions, dropped, strict=True)])
        if not self._drops:
            return text
        # Whether or not this micro-batch has any: every rank must run the same layers, and give each a gradient.
        mask, unconditional = torch.tensor(dropped), self.encode_prompt(None)
        return {
            name: torch.where(mask.to(rows.device).view(-1, *[1] * (rows.ndim - 1)), unconditional[name], rows)
            for name, rows in text.items()
        }

    def encode_prompt(self, prompt: str | None) -> Rows:
        """Encode one prompt. None gives the unconditional embedding."""
        return self._text.encode(self._pipeline, [prompt])
