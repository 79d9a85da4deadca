"""Qwen-Image-Edit, whose text encoder sees the references too. Plus, from 2509 on, takes several."""

import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar
from unittest import mock

from numpy.typing import NDArray

from trainer.data.references import ReferenceView
from trainer.families.base import ImageRequest
from trainer.families.inputs import Rows, Sizes, reference_sizes
from trainer.families.inputs.references import PIPELINE_RESOLUTION, Reference
from trainer.families.loading.single_file import ZERO_REFERENCE_TIMESTEP, SingleFileFormat
from trainer.families.models.qwen_image import QwenImage, QwenText

_SIDE_MULTIPLE = 32
_VISION_TOKEN_SIDE = 28
_LABEL_TOKENS = 7  # "Picture 1: ", and the marks around its tokens
_EDIT = r"(?:(?<![a-z])|image)edit(?!ion|or)"
(_SIGNATURE,) = QwenImage.single_file.signatures


def _stretched(height: int, width: int, resolution: int) -> ReferenceView:
    """The reference at about `resolution` squared pixels, whether that enlarges or shrinks it."""
    columns = math.sqrt(resolution**2 * (width / height))
    sides = (max(round(side / _SIDE_MULTIPLE), 1) * _SIDE_MULTIPLE for side in (columns / (width / height), columns))
    return ReferenceView.centred(next(sides), next(sides))


def _mark_image_tokens(encoder: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A forward pre-hook that tells the text encoder which tokens are a reference's, so that they get grid positions.

    The stock pipelines drop the processor's `mm_token_type_ids`, and the encoder then numbers those tokens as text.
    """
    is_image = kwargs["input_ids"] == encoder.config.image_token_id
    return args, kwargs | {"mm_token_type_ids": is_image.int()}


class QwenReferences(Reference):
    def fit(self, height: int, width: int) -> ReferenceView:
        return _stretched(height, width, self.resolution)


class QwenReference(QwenReferences):
    counts = range(1, 2)


class QwenEditText(QwenText):
    """The embedding of a caption together with its references. A dropped caption still has them."""

    fields = ("caption", "references")
    seen_resolution: ClassVar[int] = PIPELINE_RESOLUTION
    label_tokens: ClassVar[int] = -1  # the template has the marks, and one token for the reference to replace

    @property
    def version(self) -> int:
        return 2  # 1 numbered a reference's tokens as text

    @property
    def encoders(self) -> list[str]:
        return sorted([*super().encoders, "processor"])

    def fit(self, height: int, width: int) -> ReferenceView:
        resolution = self._components.config.reference_resolution or PIPELINE_RESOLUTION
        return _stretched(height, width, min(resolution, self.seen_resolution))

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        tokens, width = super().shapes(sizes)["sequence"]
        views = [self.fit(*size) for size in reference_sizes(sizes)]
        return {"sequence": (tokens + sum(self._tokens_of(view.height, view.width) for view in views), width)}

    def encode(self, pipeline: Any, captions: Sequence[Any], *references: Sequence[Any]) -> Rows:
        rows = []
        for caption, *images in zip(captions, *references, strict=True):  # Plus's processor takes no batch
            with pipeline.text_encoder.register_forward_pre_hook(_mark_image_tokens, with_kwargs=True):
                (row,), _ = pipeline.encode_prompt(" " if caption is None else caption, image=images)
            # The pipeline ignores its max_sequence_length, and a caption of any length would reach the denoiser.
            rows.append(row[: self.max_tokens + sum(self._tokens_of(image.height, image.width) for image in images)])
        return {"sequence": rows}

    def _tokens_of(self, height: int, width: int) -> int:
        return math.prod(max(round(side / _VISION_TOKEN_SIDE), 2) for side in (height, width)) + self.label_tokens


class QwenEditPlusText(QwenEditText):
    seen_resolution = 384
    label_tokens = _LABEL_TOKENS


class QwenImageEdit(QwenImage):
    name = "qwen-image-edit"
    pipeline_classes = ("QwenImageEditPipeline",)
    single_file = SingleFileFormat((_SIGNATURE._replace(base="Qwen/Qwen-Image-Edit", named=_EDIT),))
    architecture = "qwen-image-edit"
    _text_class = QwenEditText
    _reference_class: ClassVar[type[Reference]] = QwenReference

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        """The pipeline has no argument for a reference's size, so its function for that gives ours."""
        module, sizes = sys.modules[type(pipeline).__module__], {i.width / i.height: i.size for i in request.references}
        own = module.calculate_dimensions
        with mock.patch.object(module, "calculate_dimensions", lambda area, ratio: sizes[ratio] + own(area, ratio)[2:]):
            return super().generate(pipeline, request, **options)


class QwenImageEditPlus(QwenImageEdit):
    name = "qwen-image-edit-plus"
    pipeline_classes = ("QwenImageEditPlusPipeline",)
    single_file = SingleFileFormat(
        (
            _SIGNATURE._replace(
                base="Qwen/Qwen-Image-Edit-2511", named=f"{ZERO_REFERENCE_TIMESTEP}|^(?=.*{_EDIT}).*2511"
            ),
            _SIGNATURE._replace(base="Qwen/Qwen-Image-Edit-2509", named=f"^(?=.*{_EDIT}).*(2509|plus)"),
        )
    )
    _text_class, _reference_class = QwenEditPlusText, QwenReferences

    @property
    def architecture(self) -> str:  # type: ignore[override]
        return "qwen-image-edit-2511" if self._settings["zero_cond_t"] else "qwen-image-edit-plus"
