"""kohya's keys for saving, sampling, logging and uploading."""

from pathlib import Path

from trainer.commands.importing.counting import epochs_as_steps
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.kohya.prompts import put_prompts_file
from trainer.commands.importing.training import put_precision, put_trackers, put_upload


def put_outputs(draft: Draft, args: Table, family: str, epoch_steps: int | None) -> None:
    name = args.get("output_name", str)
    draft.put_output_dir(args.get("output_dir", Path), name.value, name)
    put_precision(draft, "export.dtype", args.get("save_precision", str))
    draft.copy("export.title", args.get("metadata_title" if args.has("metadata_title") else "output_name", str))
    if (trigger := args.get("metadata_trigger_phrase", str)).value:
        draft.put("export.trigger_words", [trigger.value], trigger)

    steps, key = _interval(draft, args, "save", epoch_steps, "checkpoint.every")
    if draft.put("checkpoint.every", steps, key) and draft.get("method") == "lora":
        draft.put("export.every", steps, key)

    if put_prompts_file(draft, args.get("sample_prompts", Path), family):
        draft.put("sample.every", *_interval(draft, args, "sample", epoch_steps, "sample.every"))
        if draft.get("sample.every"):
            args.ignore("sample_at_first")
    else:
        args.ignore("sample_every_n_steps", "sample_every_n_epochs", "sample_at_first", "sample_sampler")

    if draft.get("validation.split"):
        draft.put("validation.every", *_interval(draft, args, "validate", epoch_steps, "validation.every"))

    # A logging_dir alone turns TensorBoard on.
    trackers = args.get("log_with", str, "tensorboard" if args.has("logging_dir") else None)
    put_trackers(draft, trackers, args.get("log_tracker_name", str))

    if (repository := args.get("huggingface_repo_id", str)).value:
        visibility = args.get("huggingface_repo_visibility", str)
        put_upload(draft, repository, visibility.value != "public", visibility)


def _interval(draft: Draft, args: Table, verb: str, epoch_steps: int | None, ours: str) -> tuple[int | None, Key]:
    steps, epochs = args.get(f"{verb}_every_n_steps", int), args.get(f"{verb}_every_n_epochs", int)
    if not epochs.value:
        return steps.value or None, steps
    if steps.value and (verb != "sample" or not epoch_steps):  # for samples alone, kohya prefers the epochs
        epochs.lose("there is one interval here, and it follows the one in steps")
        return steps.value, steps
    steps.ignore()
    return epochs_as_steps(draft, epochs, epoch_steps, ours), epochs
