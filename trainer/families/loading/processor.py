"""Qwen's processor, which turns a caption and its references into the text encoder's inputs."""

from pathlib import Path
from typing import Any, Self

import transformers


class StillsProcessor(transformers.Qwen2VLProcessor):
    """Qwen's processor without its video half, which needs torchvision.

    transformers reads a processor's parts from the signature of `__init__`, so that signature has no video processor.
    """

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: str | None = None) -> None:
        self.image_token = "<|image_pad|>"
        self.video_token = "<|video_pad|>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self.video_token_id = tokenizer.convert_tokens_to_ids(self.video_token)
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_pretrained(cls, folder: Path) -> Self:
        """Load it with Pillow's resampling, so that a cache entry does not depend on what is installed."""
        image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        return cls(image_processor, transformers.AutoTokenizer.from_pretrained(folder))
