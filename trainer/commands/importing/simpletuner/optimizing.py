"""SimpleTuner's optimizer, schedule and moving average."""

import re

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.simpletuner.tables import LEFTOVERS, OPTIMIZERS
from trainer.commands.importing.training import put_optimizer, put_schedule

_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear"}
_PERIODIC = ("cosine", "cosine_with_restarts", "sine")


def put_optimizing(draft: Draft, args: Table) -> None:
    name, text = args.get("optimizer", str, "adamw_bf16"), args.get("optimizer_config", str, "")
    items = re.split(r",(?=\s*[A-Za-z_]\w*\s*=)", text.value) if text.value else []
    ours, decay, eps, beta = OPTIMIZERS.get(name.value, (None, None, None, None))
    draft.put("optimizer.weight_decay", decay)
    draft.put("optimizer.eps", eps)
    draft.put("optimizer.betas", beta and [0.9, beta])
    rate = args.get("learning_rate", float, 4e-7)
    put_optimizer(draft, name, ours, rate, draft.arguments(args, text, items, LEFTOVERS))
    first, second = args.get("optimizer_beta1", float), args.get("optimizer_beta2", float)
    if ours and first.is_given and second.is_given:
        draft.put("optimizer.betas", [first.value, second.value], first, second)
    if draft.get("lora.text_encoder"):
        draft.copy("optimizer.text_encoder_lr", args.get("text_encoder_lr", float))
    _put_schedule(draft, args)

    norm, method = args.get("max_grad_norm", float, 2.0), args.get("grad_clip_method", str, "value")
    draft.put("train.max_grad_norm", norm.value, norm, method)
    if norm.value and method.value != "norm":
        method.lose("the gradient's norm is clipped to max_grad_norm here, not each of its values")

    if (use_ema := args.get("use_ema", bool)).value:
        ema_decay = args.get("ema_decay", float, 0.995)
        if draft.put("ema.decay", ema_decay.value, use_ema, ema_decay):
            draft.copy_if_on("ema.on_cpu", args.get("ema_cpu_only", bool))
    else:
        args.ignore("ema_decay", "ema_cpu_only", "ema_update_interval", "ema_validation")


def _put_schedule(draft: Draft, args: Table) -> None:
    schedule, warmup = args.get("lr_scheduler", str, "constant_with_warmup"), args.get("lr_warmup_steps", int)
    if schedule.value in _PERIODIC:
        draft.put("optimizer.schedule", "cosine", schedule)
        schedule.lose("SimpleTuner's rate oscillates with a period set by lr_warmup_steps; this one decays once")
    elif schedule.value == "polynomial":
        power = args.get("lr_power", float, 0.8)
        draft.put("optimizer.schedule", "linear", schedule, power)
        if power.value != 1:
            power.lose("the rate decays linearly here")
    else:
        put_schedule(draft, schedule, _SCHEDULES.get(schedule.value))
    if schedule.value == "constant" and draft.get("optimizer.name") != "schedulefree":
        warmup.ignore("SimpleTuner's `constant` has no warm-up")
    else:
        draft.copy("optimizer.warmup_steps", warmup)
