"""The entries that a plan's samples need for one input, and the way back from their keys to their images."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.cache.build.encoding import Job
from trainer.cache.build.inventory import Inventory
from trainer.cache.plan.key_set import as_keys
from trainer.cache.plan.planning import SourceImage
from trainer.cache.plan.sample_table import keys_of_input
from trainer.cache.plan.samples import entries_of
from trainer.config import Config
from trainer.families.inputs import Input

Places = NDArray[np.intp]
"""Indexes of an input's keys, as they are listed sample after sample."""


class Need(NamedTuple):
    key: str
    image: int
    """The image's number in the plan."""
    sample: int
    """The sample's number among those of its image."""
    position: int
    """The key's number among those of its sample."""


class Needs:
    def __init__(
        self, config: Config, kind: Input, images: list[SourceImage], samples: pa.Table, inventory: Inventory
    ) -> None:
        """`samples` are those of the `images`, in their order."""
        self._config, self._kind, self._images = config, kind, images
        self._inventory, self._wanted = inventory, inventory.wanted
        self._numbers = self._wanted.numbers_of(keys_of_input(samples, kind.name))
        self._first_keys = np.cumsum(np.r_[0, pc.list_value_length(samples[f"keys/{kind.name}"]).to_numpy()])
        self._first_samples = np.cumsum([0, *(len(image.views) for image in images)])

    def unmet(self) -> Places:
        return np.flatnonzero(self._inventory.lacks_numbers(self._numbers))

    def to_encode(self, besides: Iterable[str]) -> Places:
        """The first place of each key that is lacking, in the listing's order, which reads each shard or table once."""
        places = self.unmet()
        numbers, firsts = np.unique(self._numbers[places], return_index=True)
        return places[np.sort(firsts[~np.isin(numbers, self._wanted.numbers_of(as_keys(besides)))])]

    def at(self, places: Places) -> Iterator[Need]:
        samples = self._first_keys.searchsorted(places, "right") - 1
        images = self._first_samples.searchsorted(samples, "right") - 1
        columns = places, images, samples - self._first_samples[images], places - self._first_keys[samples]
        for place, *numbers in zip(*columns, strict=True):
            yield Need(self._wanted.keys[self._numbers[place]].decode(), *map(int, numbers))

    def jobs(self, places: Places, *, with_thumbnails: bool = False) -> Iterator[Job]:
        config, kind = self._config, self._kind
        for (number, sample), needs in groupby(self.at(places), lambda need: (need.image, need.sample)):
            image = self._images[number]
            entries = list(entries_of(kind, image, image.views[sample], image.captions(config), config))
            for need in needs:
                entry = entries[need.position]
                assert entry
                yield Job(need.key, kind.name, entry, with_thumbnails and sample == need.position == 0)
