"""Settings that mean the same in several trainers."""

import re

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table, number

_PRECISIONS = {
    "no": "fp32",
    "float": "fp32",
    "float32": "fp32",
    "tfloat32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
}
_MAX_ADAMW_LR = 0.01
_TRACKERS = ["tensorboard", "wandb"]


def put_precision(draft: Draft, path: str, key: Key) -> None:
    name = key.value and key.value.lower().replace("_", "")
    draft.put(path, _PRECISIONS.get(name, name), key)


def put_text_encoder_file(draft: Draft, component: str, key: Key) -> None:
    if key.value:
        draft.put("model.text_encoders", draft.get("model.text_encoders", {}) | {component: key.value}, key)


def put_batch(draft: Draft, batch: list[Key], accumulation: Key, processes: Key | None = None) -> None:
    """Convert the batch size, which in every trainer is the micro-batch of one GPU."""
    draft.put_shared("train.batch_size", [(key.value, key) for key in batch])
    ranks = processes.value if processes and processes.value else None
    if accumulation.value <= 1 and not ranks:
        accumulation.ignore("no accumulation is the default")
        return
    total = draft.get("train.batch_size", 1) * accumulation.value * (ranks or 1)
    if draft.put("train.global_batch_size", total, accumulation, *filter(None, [processes])) and not ranks:
        draft.notes.append("train.global_batch_size is that of one GPU. Multiply it by the GPUs that you trained on.")


def in_optimizer_steps(batches: Key, accumulation: int) -> int | None:
    """Convert a key that counts every accumulated batch as a step. None if it is off."""
    return max(int(batches.value / max(accumulation, 1)), 1) if batches.value > 0 else None


def put_loss(draft: Draft, table: Table) -> None:
    kind = table.get("loss_type", str, "l2")
    schedule, delta = table.get("huber_schedule", str, "snr"), table.get("huber_c", float, 0.1)
    scale = table.get("huber_scale", float, 1.0)
    if kind.value in ("huber", "smooth_l1"):
        draft.put("loss.kind", "huber", kind)
        draft.put("loss.huber_delta", delta.value * scale.value, delta, scale, schedule)
        if schedule.value != "constant":
            schedule.lose("the threshold stays at loss.huber_delta for all noise levels")
        if kind.value == "smooth_l1":
            kind.lose("huber stands in, which is the same loss times the threshold")
        return
    table.ignore("huber_schedule", "huber_c", "huber_scale")
    if kind.value != "l2":
        kind.lose("the losses here are mse and huber; mse stands in")
    elif kind.is_given:
        draft.put("loss.kind", "mse", kind)


def put_optimizer(draft: Draft, name: Key, ours: str | None, rate: Key, arguments: Table) -> None:
    """Convert the optimizer and its arguments. `ours` is our name for it, or None if we do not offer it."""
    if ours is None:
        finds_rate = re.search("prodigy|dadapt", name.value.lower())
        ours = "prodigy" if finds_rate else "adamw"
        name.lose(f"not offered here in that form; {ours} stands in, so check optimizer.lr")
        if not finds_rate and rate.value > _MAX_ADAMW_LR:
            rate.lose("far too high for the optimizer that stands in")
        for argument in ("betas", "eps", "weight_decay") * (not finds_rate):
            if arguments.has(argument):
                arguments.get(argument).lose("meant for another optimizer")
    if not rate.lost:
        draft.copy("optimizer.lr", rate)
    draft.put("optimizer.name", ours, name)
    ours = draft.get("optimizer.name", "adamw")
    for argument in ("weight_decay", "eps", "d_coef"):
        key = arguments.get(argument)
        is_used = {"eps": ours != "adafactor", "d_coef": ours == "prodigy"}.get(argument, True)
        if key.is_given and is_used and not key.lost:
            draft.copy(f"optimizer.{argument}", arguments.get(argument, float))
    if (betas := arguments.get("betas")).is_given and not betas.lost:
        try:
            draft.put("optimizer.betas", [number(b.strip("()[]' ")) for b in str(betas.value).split(",")], betas)
        except ValueError:
            raise arguments.mistake(betas, "two numbers") from None


def check_optimizer_options(ours: str | None, rate: Key, arguments: Table, *, is_relative: bool) -> None:
    """List the options that are fixed here. `is_relative` is whether Adafactor's relative rates are on by default."""
    if ours == "adafactor":
        relative = arguments.get("relative_step", bool, is_relative)
        if relative.value or arguments.get("warmup_init", bool).value:
            for key in (relative, rate):
                key.lose("Adafactor does not find its own rate here, so check optimizer.lr")
        if (scaled := arguments.get("scale_parameter", bool, is_relative)).value:
            scaled.lose("Adafactor's rate is not scaled by the size of the weights here")
    if ours == "prodigy":
        for option in ("use_bias_correction", "safeguard_warmup", "decouple"):
            if not (key := arguments.get(option, bool, option == "decouple")).value:
                key.lose("always on here")
            key.ignore("always on here")


def put_schedule(draft: Draft, schedule: Key, ours: str | None) -> None:
    if not draft.put("optimizer.schedule", ours, schedule):
        schedule.lose("the schedules here are constant, linear and cosine; constant stands in")


def put_warmup_share(draft: Draft, warmup: Key, steps: int | None) -> None:
    if steps:
        draft.put("optimizer.warmup_steps", int(warmup.value * steps), warmup)
    else:
        warmup.lose("a share of an unknown number of steps; `steadytune plan` shows them, for optimizer.warmup_steps")


def put_trackers(draft: Draft, chosen: Key, project: Key) -> None:
    names = [name.strip() for name in (chosen.value or "none").lower().split(",")]
    if set(names) - {*_TRACKERS, "all", "none"}:
        chosen.lose("the trackers here are tensorboard and wandb")
    trackers = [name for name in _TRACKERS if name in names or "all" in names]
    draft.put("report.trackers", trackers or None, chosen)
    if "wandb" in trackers:
        draft.copy("report.project", project)
    project.ignore("only for Weights & Biases")


def put_upload(draft: Draft, repository: Key, is_private: bool, *keys: Key) -> None:
    if "/" not in (repository.value or ""):
        for key in (repository, *keys):
            key.lose("export.push_to needs the repository as owner/name")
    elif draft.put("export.push_to", repository.value, repository, *keys):
        draft.put("export.private", is_private, *keys)
        draft.notes.append("The run uploads its export to the hub, as the imported config does: see export.push_to.")
