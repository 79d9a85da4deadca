"""Qwen's processor, which turns a caption and its references into the text encoder's inputs."""

from pathlib import Path
from typing import Any, Self

import transformers


class StillsProcessor(transformers.Qwen2VLProcessor):
    """Less the video half, which needs torchvision. transformers takes a processor's parts from this signature."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: str | None = None) -> None:
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids([self.image_token, self.video_token])
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_pretrained(cls, folder: Path) -> Self:
        """With Pillow's resampling on every host, so that a cache entry does not depend on what is installed."""
        image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        return cls(image_processor, transformers.AutoTokenizer.from_pretrained(folder))
