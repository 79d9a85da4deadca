"""The training images that pictures are scored against."""

import logging
from collections.abc import Iterator, Sequence

from PIL import Image

from trainer.base.errors import UsageError
from trainer.cache.plan.pixels import Crop, first_frame, reading_threads, render_all
from trainer.commands.inspection.survey import Survey
from trainer.config import Config
from trainer.families import Family

log = logging.getLogger(__name__)

_MOST_IMAGES = 1000


class Subjects:
    """The images of all the runs together, so that their scores are comparable. Class images are left out."""

    def __init__(self, runs: Sequence[Config], family: Family) -> None:
        self._found: dict[str, tuple[Config, Crop]] = {}
        for config in {config.data.model_dump_json(): config for config in runs}.values():
            try:
                images = Survey(config, family).plan.images
            except UsageError as error:
                raise UsageError(
                    f"--scores needs the training images of {config.locate(config.output_dir)}. If they have moved, "
                    f"add --set data.sources.0.path=FOLDER. {error}"
                ) from None
            subjects = (image for image in images if image.repeats and not image.settings(config).regularisation)
            self._found = {image.record.digest: (config, image.first_crop(config)) for image in subjects} | self._found
        if not self._found:
            raise UsageError("--scores needs training images, and these runs have only class images.")
        if len(self._found) > _MOST_IMAGES:
            log.warning("The scores use %d of %d training images, and miss copies of others.", _MOST_IMAGES, len(self))
            kept = set(sorted(self._found)[:_MOST_IMAGES])
            self._found = {digest: own for digest, own in self._found.items() if digest in kept}
        self.names: list[str] = []
        """Those of the images that `pictures` has given."""

    def __len__(self) -> int:
        return len(self._found)

    def pictures(self) -> Iterator[Image.Image]:
        """Each as the model was given it."""
        for config in {id(config): config for config, _ in self._found.values()}.values():
            crops, threads = [crop for own, crop in self._found.values() if own is config], reading_threads(config, 1)
            for crop, picture in render_all(crops, config, threads=threads, ahead=2 * threads):
                if not isinstance(picture, Exception):
                    self.names.append(crop.container.name(crop.member))
                    yield first_frame(picture)
