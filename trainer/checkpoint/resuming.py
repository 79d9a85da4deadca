"""Whether a run may continue from a checkpoint, and what has changed since."""

import logging

from trainer.checkpoint.format import Checkpoint, Provenance
from trainer.config import flatten
from trainer.config.schema import ControlNetConfig, LoraConfig
from trainer.errors import UsageError

log = logging.getLogger(__name__)

_SHAPE_BY_METHOD = {
    "lora": [f"lora.{key}" for key in LoraConfig.model_fields if key != "ranks"],
    "controlnet": [f"controlnet.{key}" for key in ControlNetConfig.model_fields],
}
_AFFECTS_TRAINING = (
    "seed",
    "model.prediction_type",
    "model.zero_terminal_snr",
    "model.guidance",
    "captions.",
    "train.",
    "timesteps.",
    "loss.",
    "optimizer.",
    "ema.decay",
    "validation.split",
    "validation.max_images",
)
_HARMLESS = ("train.log_every", "train.gradient_checkpointing", "train.offload_blocks", "train.max_minutes")


def check_resumable(checkpoint: Checkpoint, now: Provenance, *, allow_data_change: bool) -> None:
    then = checkpoint.marker.provenance
    before, after = flatten(then.config), flatten(now.config)
    changes = {
        key: f"{key} was {before[key]}, and is now {after[key]}"
        for key in after
        if before.get(key, after[key]) != after[key]
    }

    def refuse(reason: str, remedy: str = "Restore that") -> UsageError:
        return UsageError(f"Cannot resume from {checkpoint.folder}: {reason}. {remedy}, or choose a new output_dir.")

    if "model.expert" in changes:
        raise refuse(changes["model.expert"])
    if (then.family, then.denoiser) != (now.family, now.denoiser):
        raise refuse(
            f"it was trained on the weights then at {before['model.path']}, and those at {after['model.path']} differ",
            "Use that model",
        )
    if then.training_adapter != now.training_adapter:
        was = before.get("model.training_adapter")
        raise refuse(f"model.training_adapter has changed from {f'the file then at {was}' if was else 'none'}")
    for key in ("method", "optimizer.name", "model.clip_skip", *_SHAPE_BY_METHOD.get(after["method"], ())):
        if key in changes:
            raise refuse(changes[key])
    if after["method"] == "lora" and (ranks := then.config["lora"].get("ranks", {})) != now.config["lora"]["ranks"]:
        raise refuse(f"lora.ranks was {ranks}, and is now {now.config['lora']['ranks']}")
    if checkpoint.marker.step > after["train.steps"]:
        raise refuse(f"it is past the run's last step, {after['train.steps']}", "Raise train.steps")
    if then.dataset != now.dataset:
        change = (
            f"the images, captions or their encoding have changed ({then.samples:,} samples then, {now.samples:,} now)"
        )
        if not allow_data_change:
            raise refuse(change, "Add --set checkpoint.allow_data_change=true to go on with the new data")
        log.warning("Since the checkpoint, %s.", change)
    if then.order_version != now.order_version:
        log.warning("This release orders batches differently from the checkpoint's, so the resume is not exact.")
    for key, change in changes.items():
        if key.startswith(_AFFECTS_TRAINING) and key not in _HARMLESS:
            log.warning("Changed since the checkpoint: %s.", change)
