"""The config's clip lengths and frame rate, checked against the model and completed from it."""

from trainer.base.errors import UsageError
from trainer.config import Config, with_values
from trainer.families.base import Family
from trainer.families.inputs.clips import FRAMES_IN_A_LATENT


def settle_clips(config: Config, family: Family) -> Config:
    """The config in which `data.frames` is set if, and only if, its sources are to be read as clips."""
    data, own = config.data, family.clips
    if own is None:
        if set(data.frames) - {1} or data.fps or "max_clips" in data.model_dump(exclude_defaults=True):
            raise UsageError(f"data.frames, fps and max_clips are for video models, and this model is {family.name}.")
        return with_values(config, {"data.frames": []}, "the config") if data.frames else config
    for length in data.frames:
        check_length("data.frames", length, family)
    if 1 not in own.lengths and any(source.generate for source in data.sources):
        raise UsageError(f"A source's `generate` makes stills, which {family.name} cannot learn from.")
    settled: dict[str, object] = {"data.frames": sorted(set(data.frames))}
    if data.sources:  # without them, the cache says how they were read
        settled = {"data.frames": sorted(set(data.frames or own.lengths)), "data.fps": float(data.fps or own.fps)}
    return with_values(config, settled, "the config")


def check_length(key: str, length: int, family: Family) -> None:
    """The VAE would drop the surplus frames in silence."""
    if surplus := (length - 1) % FRAMES_IN_A_LATENT:
        raise UsageError(
            f"{key} has {length}, but this model's clips have 1 frame more than a multiple of {FRAMES_IN_A_LATENT}. "
            f"Use {length - surplus} or {length - surplus + FRAMES_IN_A_LATENT}."
        )
    if length == 1 and family.clips and 1 not in family.clips.lengths:
        raise UsageError(f"{key} has 1, but {family.name} continues a first frame, and a still has no other.")
