"""ai-toolkit's length of training, optimizer, schedule and moving average."""

from trainer.commands.importing.ai_toolkit.tables import LEFTOVERS
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.training import (
    check_optimizer_options,
    in_optimizer_steps,
    put_batch,
    put_optimizer,
    put_schedule,
)

# Our optimizer's name, and the weight decay that ai-toolkit defaults to.
_OPTIMIZERS = {
    "adamw": ("adamw", 0.01),
    "adamw8bit": ("adamw8bit", 0.01),
    "adam": ("adamw", 0.0),
    "adam8bit": ("adamw8bit", 0.0),
    "adafactor": ("adafactor", 0.0),
    "prodigy": ("prodigy", 0.0),
}
_EPSILON = 1e-6
_MIN_PRODIGY_LR = 0.1  # below which ai-toolkit uses 1
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
}


def put_steps(draft: Draft, train: Table, batch: list[Key]) -> int:
    """Convert the batch and the steps. Returns how many of ai-toolkit's steps make one optimizer step."""
    within, across = train.get("gradient_accumulation", int, 1), train.get("gradient_accumulation_steps", int, 1)
    if across.value < 0:
        across.lose("gradients are not accumulated over a whole epoch here; see train.global_batch_size")
    accumulation, other = (across, within) if across.value > 1 else (within, across)
    other.ignore()
    put_batch(draft, batch, accumulation)
    per_step: int = max(across.value, 1)
    steps = train.get("steps", int, 1000)
    draft.put("train.steps", in_optimizer_steps(steps, per_step), steps)
    if per_step > 1:
        draft.notes.append(
            f"ai-toolkit counts each accumulated batch as a step, so its steps are divided by {per_step}."
        )
    return per_step


def put_optimizing(draft: Draft, train: Table, per_step: int) -> None:
    name, rate = train.get("optimizer", str, "adamw"), train.get("lr", float, 1e-6)
    arguments = draft.section(train, "optimizer_params", LEFTOVERS)
    ours, decay = _OPTIMIZERS.get(name.value.lower(), (None, None))
    if name.value.lower().startswith(("prodigy", "dadapt")) and rate.value < _MIN_PRODIGY_LR:
        rate.value = 1.0
    draft.put("optimizer.weight_decay", decay)
    draft.put("optimizer.eps", _EPSILON if ours not in (None, "adafactor") else None)
    check_optimizer_options(ours, rate, arguments, is_relative=False)
    put_optimizer(draft, name, ours, rate, arguments)
    _put_schedule(draft, train, per_step)

    ema = draft.section(train, "ema_config", LEFTOVERS)
    if (use_ema := ema.get("use_ema", bool)).value:
        ema_decay = ema.get("ema_decay", float, 0.999)
        draft.put("ema.decay", ema_decay.value, use_ema, ema_decay)
    else:
        ema.ignore_all("the moving average is off")


def _put_schedule(draft: Draft, train: Table, per_step: int) -> None:
    schedule, options = (
        train.get("lr_scheduler", str, "constant"),
        draft.section(train, "lr_scheduler_params", LEFTOVERS),
    )
    if schedule.value == "linear":  # torch's LinearLR, which rises from a third of the rate unless it is told otherwise
        ends = options.get("start_factor", float, 1 / 3), options.get("end_factor", float, 1)
        if [key.value for key in ends] == [1, 0]:
            draft.put("optimizer.schedule", "linear", schedule, *ends)
        else:
            schedule.lose("ai-toolkit's `linear` does not decay from the full rate to 0; constant stands in")
        return
    put_schedule(draft, schedule, _SCHEDULES.get(schedule.value))
    if schedule.value == "constant_with_warmup":
        warmup = options.get("num_warmup_steps", int, 1000)
        draft.put("optimizer.warmup_steps", in_optimizer_steps(warmup, per_step), warmup)
