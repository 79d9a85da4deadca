"""kohya's optimizer and schedule."""

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.kohya.tables import LEFTOVERS
from trainer.commands.importing.training import check_optimizer_options, put_optimizer, put_schedule, put_warmup_share

_OPTIMIZERS = {
    "adamw": "adamw",
    "pagedadamw": "adamw",
    "pagedadamw32bit": "adamw",
    "adamw8bit": "adamw8bit",
    "pagedadamw8bit": "adamw8bit",
    "adafactor": "adafactor",
    "prodigy": "prodigy",
    "adamwschedulefree": "schedulefree",
}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "polynomial": "linear",  # another power than 1 is listed as lost
}


def put_optimizing(draft: Draft, args: Table, epoch_steps: int | None) -> None:
    items = args.get("optimizer_args", list, [])
    arguments = draft.arguments(args, items, items.value, LEFTOVERS)
    name = args.get("optimizer_type", str, "AdamW")
    ours = _OPTIMIZERS.get(name.value.lower().rpartition(".")[2])
    if (eight_bits := args.get("use_8bit_adam", bool)).value and not name.is_given:
        name, ours = eight_bits, "adamw8bit"

    rate = args.get("learning_rate", float, 2e-6)
    if draft.get("method") == "lora" and args.get("unet_lr", float).value:
        rate.ignore("unet_lr overrules it")
        rate = args.get("unet_lr")
    if draft.get("method") == "lora" and args.get("unet_lr", float).value == 0:
        args.get("unet_lr").lose("the denoiser is always trained here")
    check_optimizer_options(ours, rate, arguments, is_relative=True)
    put_optimizer(draft, name, ours, rate, arguments)
    if draft.get("optimizer.name") in ("adafactor", "prodigy", "schedulefree"):  # these libraries' default is 0
        draft.put("optimizer.weight_decay", draft.get("optimizer.weight_decay", 0.0))

    if draft.get("optimizer.name") == "schedulefree":
        draft.copy("optimizer.warmup_steps", arguments.get("warmup_steps", int))
        args.ignore("lr_scheduler", "lr_warmup_steps")
    else:
        _put_schedule(draft, args, epoch_steps)


def _put_schedule(draft: Draft, args: Table, epoch_steps: int | None) -> None:
    schedule, warmup = args.get("lr_scheduler", str, "constant"), args.get("lr_warmup_steps", float, 0)
    put_schedule(draft, schedule, _SCHEDULES.get(schedule.value))
    if schedule.value == "cosine_with_restarts":
        cycles = args.get("lr_scheduler_num_cycles", int, 1)
        draft.put("optimizer.restarts", cycles.value - 1 or None, cycles)
    if schedule.value == "cosine_with_min_lr" and (ratio := args.get("lr_scheduler_min_lr_ratio", float, 0)).value:
        draft.put("optimizer.min_lr", ratio.value * draft.get("optimizer.lr", 1e-4), ratio)
    if 0 < warmup.value < 1:
        put_warmup_share(draft, warmup, draft.get("train.steps") or draft.get("train.epochs", 0) * (epoch_steps or 0))
    else:
        draft.put("optimizer.warmup_steps", int(warmup.value) or None, warmup)
