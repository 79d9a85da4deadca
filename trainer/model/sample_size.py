"""The size of generated images and clips, which sampling and its memory estimate share."""

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.families import Family
from trainer.families.clip_settings import check_length


def sample_size(config: Config, family: Family, aspect: float = 1) -> tuple[int, int]:
    """The height and width in pixels. Unless the config gives a side, the width is about `aspect` times the height."""
    sample, multiple = config.sample, max(family.latent.side_multiple, 8)
    for key, side in (("height", sample.height), ("width", sample.width)):
        if side and side % multiple:
            raise UsageError(f"sample.{key} is {side}. It should be a multiple of {multiple} for this model.")
    usual = (config.data.resolution or family.latent.native_resolution) // multiple * multiple
    if sample.height or sample.width:
        return sample.height or usual, sample.width or usual
    height, width = (max(round(usual * aspect**power / multiple), 1) * multiple for power in (-0.5, 0.5))
    return height, width


def sample_frames(config: Config, family: Family) -> int:
    asked = config.sample.frames
    if not family.clips:
        if asked not in (None, 1):
            raise UsageError(f"sample.frames is for video models, and this model is {family.name}.")
        return 1
    check_length("sample.frames", frames := asked or max(config.data.frames or family.clips.lengths), family)
    return frames
