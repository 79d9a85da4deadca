"""OneTrainer's optimizer, schedule and moving average."""

import math

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table, inherited
from trainer.commands.importing.onetrainer.tables import LEFTOVERS
from trainer.commands.importing.training import (
    check_optimizer_options,
    in_optimizer_steps,
    put_optimizer,
    put_schedule,
    put_warmup_share,
)

# Our optimizer's name, the weight decay that OneTrainer defaults to, and the further options that change its result.
_OPTIMIZERS = {
    "ADAMW": ("adamw", 0.01, "amsgrad maximize"),
    "ADAM": ("adamw", 0.0, "amsgrad maximize"),
    "ADAMW_8BIT": ("adamw8bit", 0.01, "percentile_clipping"),
    "ADAM_8BIT": ("adamw8bit", 0.0, "percentile_clipping"),
    "ADAFACTOR": ("adafactor", 0.0, "beta1 clip_threshold decay_rate"),
    "PRODIGY": ("prodigy", 0.0, "beta3 d0 growth_rate"),
    "SCHEDULE_FREE_ADAMW": ("schedulefree", 0.01, "r weight_lr_power"),
}
_SCHEDULES = {"CONSTANT": "constant", "LINEAR": "linear", "COSINE": "cosine"}


def put_optimizing(draft: Draft, args: Table, denoiser: Table, epoch_steps: int | None) -> float:
    """Convert the optimizer. Returns the factor by which OneTrainer scales every learning rate."""
    arguments = draft.section(args, "optimizer", LEFTOVERS)
    name = arguments.get("optimizer", str, "ADAMW")
    ours, decay, further = _OPTIMIZERS.get(name.value, (None, None, ""))
    rate = inherited((denoiser, args), "learning_rate", float, 3e-6)
    draft.put("optimizer.weight_decay", decay)
    check_optimizer_options(ours, rate, arguments, is_relative=False)
    put_optimizer(draft, name, ours, rate, arguments)
    scale = _put_rate_scale(draft, args)
    first, second = arguments.get("beta1", float, 0.9), arguments.get("beta2", float, 0.999)
    if ours not in (None, "adafactor") and (first.is_given or second.is_given):
        draft.put("optimizer.betas", [first.value, second.value], first, second)
    for option, key in arguments.keys.items():  # a saved config has the options of all optimizers
        if option not in further.split():
            key.ignore("only for another optimizer, or for the speed of this one")
    _put_schedule(draft, args, epoch_steps)

    is_unlimited = "clip_grad_norm" in args.keys and not args.has("clip_grad_norm")
    norm = args.get("clip_grad_norm", float)
    draft.put("train.max_grad_norm", 0 if is_unlimited else norm.value, norm)
    _put_ema(draft, args)
    return scale


def _put_rate_scale(draft: Draft, args: Table) -> float:
    scaler = args.get("learning_rate_scaler", str, "NONE")
    batch = draft.get("train.batch_size", 1)
    accumulation = draft.get("train.global_batch_size", batch) // batch
    factors = {"BATCH": batch, "GRADIENT_ACCUMULATION": accumulation, "BOTH": batch * accumulation}
    if not (factor := factors.get(scaler.value.removeprefix("GLOBAL_"))) or not draft.get("optimizer.lr"):
        return 1
    draft.put("optimizer.lr", draft.get("optimizer.lr") * math.sqrt(factor), scaler)
    if scaler.value.startswith("GLOBAL_"):
        scaler.lose("optimizer.lr is scaled as for one GPU")
    return math.sqrt(factor)


def _put_schedule(draft: Draft, args: Table, epoch_steps: int | None) -> None:
    warmup = args.get("learning_rate_warmup_steps", float, 200)
    if draft.get("optimizer.name") == "schedulefree":  # which counts its own steps
        draft.put("optimizer.warmup_steps", int(warmup.value), warmup)
        args.ignore("learning_rate_scheduler")
        return
    schedule = args.get("learning_rate_scheduler", str, "CONSTANT")
    put_schedule(draft, schedule, _SCHEDULES.get(schedule.value))
    if schedule.value in _SCHEDULES:
        args.ignore("learning_rate_cycles", "custom_learning_rate_scheduler", "scheduler_params")
    if 0 < warmup.value <= 1:
        put_warmup_share(draft, warmup, args.get("epochs", int, 100).value * (epoch_steps or 0))
    else:
        accumulation = args.get("gradient_accumulation_steps", int, 1).value
        draft.put("optimizer.warmup_steps", in_optimizer_steps(warmup, accumulation), warmup)


def _put_ema(draft: Draft, args: Table) -> None:
    """OneTrainer applies its decay once in several steps, and we apply ours in each."""
    mode, decay = args.choice("ema", "OFF GPU CPU", "OFF"), args.get("ema_decay", float, 0.999)
    interval = args.get("ema_update_step_interval", int, 5)
    if mode.is_off:
        args.ignore("ema_decay", "ema_update_step_interval", "non_ema_sampling")
        return
    per_step = round(max(decay.value, 0) ** (1 / max(interval.value, 1)), 8)
    if draft.put("ema.decay", per_step, mode, decay, interval) and mode.value == "CPU":
        draft.put("ema.on_cpu", True, mode)
