"""An entry's key is a hash of all that determines it, and of nothing else."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from PIL import ImageColor

from trainer.cache.index import FileIndex
from trainer.config import Config
from trainer.config.schema import Precision
from trainer.data.buckets import View
from trainer.data.images import PIXELS_VERSION
from trainer.digests import digest_values
from trainer.families import Family
from trainer.families.loading.fingerprints import digest_config, fingerprint


@dataclass(frozen=True)
class Precisions:
    vae: Precision
    text_encoder: Precision
    stored_latents: Precision
    stored_text: Precision

    @classmethod
    def of(cls, config: Config, family: Family) -> Self:
        cache = config.cache
        text_encoder = family.text_precision if cache.text_encoder_dtype == "auto" else cache.text_encoder_dtype
        return cls(
            vae=cache.vae_dtype,
            text_encoder=text_encoder,
            stored_latents="fp32" if cache.dtype == "auto" else cache.dtype,
            stored_text=text_encoder if cache.dtype == "auto" else cache.dtype,
        )


@dataclass(frozen=True)
class Encoders:
    """Fingerprints of what turns pixels and captions into entries."""

    family: str
    vae_config: str
    vae: str
    text: str
    text_settings: dict[str, Any]
    precisions: Precisions
    vae_tile: int | None = None

    @classmethod
    def of(cls, config: Config, family: Family, index: FileIndex) -> Self:
        return cls(
            family=family.name,
            vae_config=digest_config(family.files.config("vae")),
            vae=fingerprint_vae(family, index),
            text=fingerprint_text(family, index),
            text_settings=family.text_settings,
            precisions=Precisions.of(config, family),
            vae_tile=config.cache.vae_tile,
        )

    def latent_key(self, image_digest: str, view: View, background: str | None) -> str:
        """`background` is None for an opaque image, which it cannot affect."""
        colour = ImageColor.getrgb(background)[:3] if background else None
        tile = [self.vae_tile] if self.vae_tile and max(view.height, view.width) > self.vae_tile else []
        return digest_values("latent", self._for_latents, image_digest, view, colour, *tile)

    def mask_key(self, image_digest: str, view: View, *, is_alpha: bool) -> str:
        return digest_values("mask", self._for_latents, image_digest, view, is_alpha)

    def text_key(self, caption: str | None) -> str:
        """None stands for the unconditional embedding, which need not be that of the empty caption."""
        return digest_values("text", self._for_text, caption)

    @cached_property
    def _for_latents(self) -> str:
        return digest_values(self.family, self.vae, self.precisions.vae, self.precisions.stored_latents, PIXELS_VERSION)

    @cached_property
    def _for_text(self) -> str:
        return digest_values(self.family, self.text, self.precisions.text_encoder, self.precisions.stored_text)


def fingerprint_vae(family: Family, index: FileIndex) -> str:
    return fingerprint(family.files, ["vae"], index.digest_of_model_file)


def fingerprint_text(family: Family, index: FileIndex) -> str:
    weights = fingerprint(family.files, family.text_components, index.digest_of_model_file)
    return digest_values(weights, family.text_settings, family.text_version)
