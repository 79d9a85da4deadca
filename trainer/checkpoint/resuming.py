"""Whether a run may continue from a checkpoint, and what has changed since."""

import logging
import re
from typing import Any

from trainer.base.errors import UsageError
from trainer.checkpoint.format import Checkpoint, Provenance
from trainer.config import flatten, plain_config
from trainer.config.schema import ControlNetConfig, LoraConfig

log = logging.getLogger(__name__)

_SHAPE_BY_METHOD = {
    "lora": [f"lora.{key}" for key in LoraConfig.model_fields if key not in ("ranks", "dropout")],
    "controlnet": [f"controlnet.{key}" for key in ControlNetConfig.model_fields],
}
_DEFINES_THE_RESULT = re.compile(
    r"seed|model\.(prediction_type|zero_terminal_snr|guidance)|(captions|timesteps|loss|optimizer)\..*|lora\.dropout"
    r"|data\.sources\.\d+\.share|train\.(global_batch_size|max_grad_norm|token_routing.*)|ema\.decay"
    r"|validation\.(split|max_images)|export\.(title|trigger_words)"
)
"""The keys that a finished run can no longer follow. Those that suit it to a machine are not among them."""
_CHANGES_THE_ARITHMETIC = re.compile(r"train\.(?!log_every|gradient_checkpointing|offload_blocks|max_minutes).*")
_WORTH_TELLING = ("sample.every", "export.every")


def check_resumable(checkpoint: Checkpoint, now: Provenance, *, allow_data_change: bool) -> None:
    then, step = checkpoint.marker.provenance, checkpoint.marker.step
    before, after = flatten(plain_config(then.parsed_config())), flatten(now.config)  # with later keys' defaults
    # A host that only trains need not name the sources.
    keys = [key for key in before | after if not key.startswith("data.sources") or (key in before and key in after)]
    changes = {
        key: f"{key} was {before.get(key)}, and is now {after.get(key)}"
        for key in keys
        if before.get(key) != after.get(key)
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
    if then.scheduler not in (None, now.scheduler):
        raise refuse(f"the scheduler's config at {after['model.path']} is not the one that it was trained with")
    if then.order_version != now.order_version:
        raise refuse("it is from a release that orders the batches in another way", "Use that release")
    if then.training_adapter != now.training_adapter:
        was = before.get("model.training_adapter")
        raise refuse(f"model.training_adapter has changed from {f'the file then at {was}' if was else 'none'}")
    for key in ("method", "optimizer.name", "model.clip_skip", *_SHAPE_BY_METHOD.get(after["method"], ())):
        if key in changes:
            raise refuse(changes[key])
    if after["method"] == "lora" and (ranks := then.config["lora"].get("ranks", {})) != now.config["lora"]["ranks"]:
        raise refuse(f"lora.ranks was {ranks}, and is now {now.config['lora']['ranks']}")
    if step > after["train.steps"]:
        raise refuse(f"it is past the run's last step, {after['train.steps']}", "Raise train.steps")
    defining = [change for key, change in changes.items() if _DEFINES_THE_RESULT.fullmatch(key)]
    if then.dataset != now.dataset:
        change = (
            f"the images, captions or their encoding have changed ({then.samples:,} samples then, {now.samples:,} now)"
        )
        if not allow_data_change:
            raise refuse(change, "Add --set checkpoint.allow_data_change=true to go on with the new data")
        defining.append(change)
    if defining and step == after["train.steps"]:
        raise UsageError(
            f"{checkpoint.folder} is the run's last step, so this would change nothing: {'; '.join(defining)}. "
            "To train on from it, raise train.steps."
            + " For a new run, choose a new output_dir."
            * ("checkpoint.start_from" not in changes)
        )
    start = after["checkpoint.start_from"] if "checkpoint.start_from" not in changes else None
    # Other settings may be meant for another try from that checkpoint. New data or a new schedule are meant for here.
    is_meant_for_here = then.dataset != now.dataset or after["optimizer.schedule_start"] == step
    if defining and start and not is_meant_for_here and not re.search(rf"(^|-){step}/*$", start):
        raise UsageError(
            f"The run has gone on from checkpoint.start_from to step {step}, and now {'; '.join(defining)}. To go on "
            "from there, unset checkpoint.start_from. To start again, branch into a new output_dir."
        )
    if "optimizer.warmup_steps" in changes and _is_warm_up_over(step, before, after):
        raise refuse(f"{changes['optimizer.warmup_steps']}, but the warm-up is over either way")
    told = (
        change for key, change in changes.items() if _CHANGES_THE_ARITHMETIC.fullmatch(key) or key in _WORTH_TELLING
    )
    for change in dict.fromkeys([*defining, *told]):
        log.warning("Changed since the checkpoint: %s.", change)


def _is_warm_up_over(step: int, before: dict[str, Any], after: dict[str, Any]) -> bool:
    """A decaying schedule still depends on the warm-up's length."""
    longest = max(before["optimizer.warmup_steps"], after["optimizer.warmup_steps"])
    return bool(
        step - after["optimizer.schedule_start"] >= longest
        and after["optimizer.schedule"] == before["optimizer.schedule"] == "constant"
    )
