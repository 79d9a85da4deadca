"""From a picture to its samples: one for each resolution, with all its views and captions."""

from collections.abc import Iterator
from functools import lru_cache

from trainer.cache.build.pixels import ImageJob
from trainer.cache.build.planning import SourceImage
from trainer.cache.keys import Encoders
from trainer.cache.manifest import Sample, Variant
from trainer.config import Config


class SampleBuilder:
    def __init__(self, config: Config, encoders: Encoders) -> None:
        self._config, self._encoders = config, encoders
        self._text_key = lru_cache(1024)(encoders.text_key)

    def samples_of(self, image: SourceImage) -> list[Sample]:
        record, mask, encoders = image.record, image.mask, self._encoders
        background = self._config.data.background if record.transparent else None
        captions = image.captions(self._config)
        text_keys, source = tuple(map(self._text_key, captions)), image.settings(self._config)
        return [
            Sample(
                tuple(
                    Variant(
                        encoders.latent_key(record.digest, view, background),
                        encoders.mask_key(mask.record.digest, view, is_alpha=mask.is_alpha) if mask else "",
                        view,
                    )
                    for view in views
                ),
                *(text_keys, image.repeats, source.weight, captions, image.source, source.regularisation),
            )
            for views in image.views
        ]


def jobs_for(image: SourceImage, samples: list[Sample]) -> Iterator[ImageJob]:
    for latent_key, mask_key, view in (variant for sample in samples for variant in sample.variants):
        yield from image.jobs(view, latent_key, mask_key)
