"""The text input: a caption as the stock pipeline encodes it."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from accelerate import cpu_offload

from trainer.base.devices import USABLE_SHARE, free_bytes, is_accelerator
from trainer.base.text import size
from trainer.config.schema import CacheConfig, Precision
from trainer.families.inputs import DTYPES, Field, Input, Precisions, Rows, Sizes, Tensors
from trainer.families.loading.components import Components

log = logging.getLogger(__name__)

_CAPTIONS_MEASURED = 1000


class Text(Input):
    """`sequence` (tokens, width), and for some families `pooled` (width,). Its encoder is the stock pipeline."""

    name = "text"
    fields: ClassVar[tuple[Field, ...]] = ("caption",)
    encoder_name = "text encoders"
    default_tokens: ClassVar[int] = 512
    main_suffix: ClassVar[str] = ""
    """The ending of the names of the encoder and tokenizer that read most of a caption."""
    width_key: ClassVar[str] = "joint_attention_dim"
    """The key of the denoiser's config that holds the sequence's width."""
    is_trimmed: bool = False
    """Whether padding is dropped, as it cannot change the denoiser's output. A batch's rows are then a list."""
    takes_clip_skip: ClassVar[bool] = False

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self.max_tokens = components.config.max_tokens or self.default_tokens

    @abstractmethod
    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        """The embeddings that the stock pipeline's `__call__` computes for these prompts."""

    def _encode_unconditional(self, pipeline: Any) -> Rows:
        """The embedding that the stock pipeline guides away from when it has no negative prompt."""
        return self._encode(pipeline, [""])

    def encode(self, pipeline: Any, captions: Sequence[Any], *references: Sequence[Any]) -> Rows:
        return self._encode_unconditional(pipeline) if captions[0] is None else self._encode(pipeline, list(captions))

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {"sequence": (self.max_tokens, self._components.denoiser_settings[self.width_key])}

    @property
    def encoders(self) -> list[str]:
        return sorted(self._components.text_encoders + self._components.tokenizers)

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens}

    def precisions(self, cache: CacheConfig) -> Precisions:
        encoder = self._published_precision() if cache.text_encoder_dtype == "auto" else cache.text_encoder_dtype
        return Precisions(encoder, encoder if cache.dtype == "auto" else cache.dtype)

    def load(self, dtype: torch.dtype, device: torch.device, tile: int | None = None) -> Any:
        pipeline = self._components.assemble({name: self._components.load(name, dtype) for name in self.encoders})
        return self.place(pipeline, device)

    def place(self, pipeline: Any, device: torch.device) -> Any:
        """Move the encoders to the device. If they do not fit, each layer goes there only while it runs.

        The same kernels then get the same weights, so offloading is no part of a cache key.
        """
        encoders = [getattr(pipeline, name) for name in self._components.text_encoders]
        needed = sum(parameter.nbytes for encoder in encoders for parameter in encoder.parameters())
        if is_accelerator(device) and needed > USABLE_SHARE * (free := free_bytes(device, 1)):
            log.info(
                "The text encoders take %s and the GPU has %s free, so they are offloaded", size(needed), size(free)
            )
            for encoder in encoders:
                cpu_offload(encoder, device)
        else:
            for encoder in encoders:
                encoder.to(device)
        return pipeline

    def weight_bytes(self, cache: CacheConfig) -> int:
        """The size of the encoders when they are loaded, from their configs alone."""
        encoders = map(self._components.on_meta_device, self._components.text_encoders)
        return sum(encoder.num_parameters() for encoder in encoders) * DTYPES[self.precisions(cache).encoder].itemsize

    def is_truncated(self, pipeline: Any, caption: str) -> bool:
        return self._count_tokens(pipeline, caption) > self.max_tokens

    def mean_padding(self, captions: Sequence[str]) -> float:
        if not (self.is_trimmed and captions):
            return 0
        pipeline = self._components.assemble({"tokenizer": self._components.load("tokenizer")})
        some = captions[:: math.ceil(len(captions) / _CAPTIONS_MEASURED)]
        tokens = sum(max(self.max_tokens - self._count_tokens(pipeline, caption), 0) for caption in some) / len(some)
        return tokens * math.prod(self.shapes({})["sequence"][1:])

    def collate(self, entries: Sequence[Tensors]) -> Rows:
        if self.is_trimmed:
            return {name: [row[name] for row in entries] for name in entries[0]}
        return super().collate(entries)

    def _count_tokens(self, pipeline: Any, caption: str) -> int:
        """The caption's length before it is truncated to `max_tokens`."""
        return len(getattr(pipeline, f"tokenizer{self.main_suffix}")(caption, verbose=False).input_ids)

    def _published_precision(self) -> Precision:
        """The dtype of the main text encoder's published weights."""
        name = f"text_encoder{self.main_suffix}"
        config = self._components.files.config(name if name in self.encoders else "text_encoder")
        published: dict[object, Precision] = {"float32": "fp32", "float16": "fp16"}
        return published.get(config.get("dtype") or config.get("torch_dtype"), "bf16")


def execution_device(encoder: Any) -> torch.device:
    """Where an encoder runs. An offloaded one's `device` is meta, and Accelerate's hook has only a private name."""
    hook = getattr(encoder.get_input_embeddings(), "_hf_hook", None)  # the whole encoder's names no device
    return hook.execution_device if hook else encoder.device


def count_chat_tokens(tokenizer: Any, caption: str, *, thinking: bool) -> int:
    chat = [{"role": "user", "content": caption}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    return len(tokenizer(text, verbose=False).input_ids)
