"""SimpleTuner's keys for saving, sampling, logging and uploading. Its `validation` is our `sample`."""

import re
from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import Table
from trainer.commands.importing.pairs import NO_REFERENCE
from trainer.commands.importing.simpletuner.tables import LEFTOVERS, SAMPLING
from trainer.commands.importing.training import put_trackers, put_upload


def put_outputs(draft: Draft, args: Table) -> None:
    draft.copy_if_on("checkpoint.every", args.get(args.first("checkpoint_step_interval", "checkpointing_steps"), int))
    keep = args.get("checkpoints_total_limit", int, 5)
    draft.copy("checkpoint.keep", keep)
    put_trackers(draft, args.get("report_to", str), args.get("tracker_project_name", str))
    repository, push = args.get("hub_model_id", str), args.get("push_to_hub", bool)
    if push.value:
        private = args.get("model_card_private", bool, True)
        put_upload(draft, repository, private.value, push, *[private] * private.is_given)
    args.ignore("hub_model_id", "model_card_private")
    _put_samples(draft, args)


def _put_samples(draft: Draft, args: Table) -> None:
    prompts = [key for key in [args.get("validation_prompt", str)] if key.value]
    if file := draft.follow(args.get("user_prompt_library", Path), is_required=False):
        library = draft.table(file, "user_prompt_library.", read_document(file)[0], LEFTOVERS)
        prompts += [key for key in library.keys.values() if isinstance(key.value, str)]
    if draft.needs_references:
        draft.notes.append("SimpleTuner takes its samples' references from the data. Here, list them in sample.pairs.")
        for key in prompts:
            key.lose(NO_REFERENCE)
    if draft.needs_references or not (
        prompts and draft.put("sample.prompts", [key.value for key in prompts], *prompts)
    ):
        args.ignore(*(name for name in args.keys if re.match("validation_(?!prompt)", name)))
        return
    draft.copy_all(args, SAMPLING)
    every = args.get(args.first("validation_step_interval", "validation_steps"), int, 100)
    if (disabled := args.get("validation_disable", bool)).value:
        disabled.ignore("sample.every is left out")
        every.ignore()
    else:
        draft.copy_if_on("sample.every", every)
    size = args.get("validation_resolution")
    if match := re.fullmatch(r"\s*(\d{1,5})(?:x(\d{1,5}))?\s*(,.*)?", str(size.value)):
        draft.put("sample.width", int(match[1]), size)
        draft.put("sample.height", int(match[2] or match[1]), size)
        if match[3]:
            size.lose("samples have one size here, the first")
