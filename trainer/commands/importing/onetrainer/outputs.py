"""OneTrainer's keys for saving and sampling. Its backups are our checkpoints, and its saves our snapshots."""

from pathlib import Path, PurePosixPath

from trainer.commands.importing.counting import epochs_as_steps
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.onetrainer.tables import TIME_UNITS
from trainer.commands.importing.prompts import put_prompts
from trainer.commands.importing.training import in_optimizer_steps, put_precision

_MINUTES = {"SECOND": 1 / 60, "MINUTE": 1, "HOUR": 60}
_STAND_IN_STEPS = 500
_OPTIONS = (
    ("width", int, None, "sample.width"),
    ("height", int, None, "sample.height"),
    ("diffusion_steps", int, None, "sample.steps"),
    ("cfg_scale", float, None, "sample.guidance"),
    ("negative_prompt", str, None, "sample.negative_prompt"),
)


def put_samples(draft: Draft, samples: list[Table]) -> None:
    enabled = [sample for sample in samples if sample.get("enabled", bool, True).value]
    for sample in samples:
        if sample not in enabled:
            sample.ignore_all("its sample is disabled")
    put_prompts(draft, [(sample,) for sample in enabled], _OPTIONS)


def put_outputs(draft: Draft, args: Table, epoch_steps: int | None) -> None:
    workspace, destination = args.get("workspace_dir", Path), args.get("output_model_destination", Path, "")
    name = PurePosixPath(destination.value).name.removesuffix(".safetensors")
    if workspace.value:
        draft.put_output_dir(workspace, name, destination)
    draft.put("export.title", name or None, destination)
    put_precision(draft, "export.dtype", args.get("output_dtype", str))
    if (tensorboard := args.get("tensorboard", bool, True)).value:
        draft.put("report.trackers", ["tensorboard"], tensorboard)

    _put_interval(draft, args, "checkpoint.every", "backup_after", (30, "MINUTE"), epoch_steps)
    if (rolling := args.get("rolling_backup", bool)).value:
        keep = args.get("rolling_backup_count", int, 3)
        draft.put("checkpoint.keep", keep.value, rolling, keep)
    args.ignore("rolling_backup_count")
    _put_interval(draft, args, "export.every", args.first("save_every", "save_after"), (0, "NEVER"), epoch_steps)
    if draft.get("sample.prompts"):
        _put_interval(draft, args, "sample.every", "sample_after", (10, "MINUTE"), epoch_steps)
    else:
        args.ignore_among("sample_after* sample_skip_first non_ema_sampling")
    if not args.get("validation", bool).value:
        args.ignore("validate_after", "validate_after_unit")


def _put_interval(
    draft: Draft, args: Table, path: str, name: str, default: tuple[int, str], epoch_steps: int | None
) -> None:
    amount, unit = args.get(name, float, default[0]), args.choice(f"{name}_unit", TIME_UNITS, default[1])
    args.ignore(amount.name, unit.name)  # unless carried below
    if unit.value == "ALWAYS":
        draft.put(path, 1, unit)
    elif unit.value == "NEVER" or not amount.value:
        return
    elif unit.value == "EPOCH":
        draft.put(path, epochs_as_steps(draft, amount, epoch_steps, path), amount, unit)
    elif unit.value == "STEP":
        draft.put(path, in_optimizer_steps(amount, args.get("gradient_accumulation_steps", int, 1).value), amount, unit)
    elif path == "checkpoint.every":
        draft.put("checkpoint.every_minutes", amount.value * _MINUTES[unit.value], amount, unit)
    elif draft.put(path, _STAND_IN_STEPS, amount, unit):
        amount.lose(f"{path} counts steps, not time; {_STAND_IN_STEPS} stands in")
