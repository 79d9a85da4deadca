"""The references of sample prompts. Preprocessing and sampling both read them here, and so agree on their keys."""

import io
from collections.abc import Sequence
from functools import cache

from PIL import Image

from trainer.base.digests import digest_bytes
from trainer.base.errors import UsageError
from trainer.cache.index import Record
from trainer.cache.plan.pixels import Crop, ScannedImage
from trainer.cache.plan.references import image_file
from trainer.cache.plan.samples import FieldValues
from trainer.config import Config
from trainer.data.clips import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, videos
from trainer.data.images import check_file_size, measure, render
from trainer.data.references import ReferenceView
from trainer.data.sources.base import extension
from trainer.families.inputs import Input
from trainer.storage import without_secrets


class PromptReferences:
    """Reads each file once, so that nothing that happens to it later can stop a run."""

    def __init__(self, config: Config) -> None:
        self._config, self.scan = config, cache(self._scan)
        self._read = cache(self._read_image)

    def entry(self, text: Input, prompt: str | None, paths: Sequence[str]) -> FieldValues:
        """What the text encoder gets for a prompt: its references too, if it reads them."""
        crops = [self.crop(text, path) for path in paths] if "references" in text.fields else []
        return FieldValues((prompt, *crops))

    def crop(self, kind: Input, path: str, size: tuple[int, int] | None = None) -> Crop:
        """The whole reference as this input sees it. A condition is stretched to the `size` of its sample."""
        _, record = image = self.scan(path)
        try:
            view = kind.fit(record.height, record.width) if size is None else ReferenceView.centred(*size)
        except ValueError as error:
            raise _unusable(path, error) from None
        return Crop.of(image, view, self._config)

    def render(self, crop: Crop) -> Image.Image:
        path = crop.container.root.path
        try:
            return render(self._read(path), crop.view, self._config.data.background)
        except (OSError, ValueError) as error:
            raise _unusable(path, error) from None

    def _read_image(self, path: str) -> bytes:
        """A video stands for its first frame."""
        if extension(path) not in VIDEO_EXTENSIONS:
            return self._config.locate(path).read()
        with self._config.locate(path).open() as file:
            facts = videos.measure(file)
            next(videos.pictures(file)).resize((facts.width, facts.height)).save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    def _scan(self, path: str) -> ScannedImage:
        try:
            if not (file := image_file(self._config, path, extensions=MEDIA_EXTENSIONS)):
                raise ValueError("there is no such image")
            (videos.check_file_size if extension(path) in VIDEO_EXTENSIONS else check_file_size)(file.size)
            data = self._read(path)
            return ScannedImage(file, Record("", digest_bytes(data), **measure(data)._asdict()))
        except (OSError, ValueError) as error:
            raise _unusable(path, error) from None


def _unusable(path: str, reason: Exception) -> UsageError:
    return UsageError(f"The sample prompts' reference {without_secrets(path)} cannot be used: {reason}.")
