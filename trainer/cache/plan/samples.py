"""Building an image's samples, and the cache entries that each of the family's inputs needs for them."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from trainer.cache.keys import reads_caption, reads_each_reference, reads_pixels
from trainer.cache.manifest import Recipe
from trainer.cache.plan.pixels import Crop
from trainer.cache.plan.planning import SourceImage
from trainer.cache.plan.sample_table import Sample
from trainer.config import Config
from trainer.config.schema import CacheConfig
from trainer.data.buckets import View
from trainer.families.inputs import DTYPES, Input, Sizes, sizes_of_references, sizes_of_view


class FieldValues(NamedTuple):
    """What one entry is encoded from."""

    values: tuple[Crop | str | None, ...]
    """A value for each of the input's fields, and for `references` one each. None is a dropped caption."""

    @property
    def content(self) -> tuple[object, ...]:
        """The part of a cache key that identifies the values, whatever files they come from."""
        return tuple(part for value in self.values for part in (value.content if isinstance(value, Crop) else [value]))

    @property
    def crops(self) -> list[Crop]:
        return [value for value in self.values if isinstance(value, Crop)]

    @property
    def caption(self) -> str | None:
        return next((value for value in self.values if isinstance(value, str)), None)

    @property
    def sizes(self) -> Sizes:
        views = [crop.view for crop in self.crops]
        own = next((sizes_of_view(view) for view in views if isinstance(view, View)), {})
        return own | sizes_of_references((view.height, view.width) for view in views if not isinstance(view, View))


def entries_of(
    kind: Input, image: SourceImage, views: Iterable[View], captions: Iterable[str], config: Config
) -> Iterator[FieldValues | None]:
    """An input's entries in the order of `Sample.keys`. None where the image lacks one of the input's fields."""
    if reads_each_reference(kind):
        yield from (FieldValues((crop,)) for view in views for crop in image.reference_crops(kind, view, config))
        return
    names = [name for name in kind.fields if name != "references"]
    sees_references = kind if "references" in kind.fields else None
    by_view: list[tuple[dict[str, Crop], list[Crop]]] = [({}, [])]
    if reads_pixels(kind):
        by_view = [
            (_with_first_frame(image.crops(view, config)), image.reference_crops(sees_references, view, config))
            for view in views
        ]
    for (crops, references), caption in product(by_view, [*captions, None] if reads_caption(kind) else [None]):
        fields = crops | {"caption": caption}
        yield FieldValues((*(fields[name] for name in names), *references)) if fields.keys() >= {*names} else None


def _with_first_frame(crops: dict[str, Crop]) -> dict[str, Crop]:
    image = crops["image"]
    if not (isinstance(view := image.view, View) and view.clip):
        return crops
    return crops | {"first frame": image._replace(view=view._replace(clip=view.clip._replace(interval=0.0)))}


def stored_bytes(kind: Input, entries: Collection[FieldValues], cache: CacheConfig) -> int:
    """The size of these entries in bytes. It is an estimate if their lengths vary and they are many."""
    count_values = lru_cache(None)(lambda sizes: sum(map(math.prod, kind.shapes(dict(sizes)).values())))
    values = sum(count_values(tuple(entry.sizes.items())) for entry in entries)
    padding = kind.mean_padding([entry.caption or "" for entry in entries]) * len(entries)
    return round(values - padding) * DTYPES[kind.precisions(cache).stored].itemsize


class SampleBuilder:
    def __init__(self, config: Config, inputs: list[Input], recipe: Recipe) -> None:
        self._config, self._inputs, self._recipe = config, inputs, recipe
        self._reference = next(filter(reads_each_reference, inputs), None)
        self._caption_key = lru_cache(1024)(self.key)

    def key(self, kind: Input, entry: FieldValues) -> str:
        return self._recipe.inputs[kind.name].key(*entry.content, *kind.key_suffix(self._config.cache, entry.sizes))

    def samples_of(self, image: SourceImage) -> list[Sample]:
        """The image's samples, one for each resolution and clip."""
        captions, source = image.captions(self._config), image.settings(self._config)

        def keys(kind: Input, views: Iterable[View]) -> tuple[str, ...]:
            key = self.key if reads_pixels(kind) else self._caption_key
            return tuple(key(kind, e) if e else "" for e in entries_of(kind, image, views, captions, self._config))

        facts = image.repeats, source.weight, captions, image.source, source.regularisation, image.record.digest
        number = image.container.root.source
        sizes = partial(image.reference_sizes, self._reference, config=self._config)
        return [
            Sample(views, {kind.name: keys(kind, views) for kind in self._inputs}, *facts, sizes(views[0]), number)
            for views in image.views
        ]
