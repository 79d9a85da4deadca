"""ai-toolkit's `save`, `logging` and `sample` sections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.commands.importing.ai_toolkit.tables import LEFTOVERS
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.prompts import parse_prompt, put_prompts
from trainer.commands.importing.training import in_optimizer_steps, put_precision, put_upload

_FLAGS = {
    "w": "width",
    "h": "height",
    "n": "neg",
    "d": "seed",
    "l": "guidance_scale",
    "cfg": "guidance_scale",
    "s": "sample_steps",
    "steps": "sample_steps",
    "m": "network_multiplier",
}
_OPTIONS = (
    ("width", int, 512, "sample.width"),
    ("height", int, 512, "sample.height"),
    ("sample_steps", int, 20, "sample.steps"),
    ("guidance_scale", float, 7, "sample.guidance"),
    ("neg", str, None, "sample.negative_prompt"),
)


def put_outputs(draft: Draft, process: Table, per_step: int) -> None:
    save = draft.section(process, "save", LEFTOVERS)
    put_precision(draft, "export.dtype", save.get("dtype", str, "float16"))
    every = save.get("save_every", int, 1000)
    steps = in_optimizer_steps(every, per_step)
    if draft.put("checkpoint.every", steps, every) and draft.get("method") == "lora":
        draft.put("export.every", steps, every)
    draft.copy("checkpoint.keep", save.get("max_step_saves_to_keep", int, 5))
    if (push := save.get("push_to_hub", bool)).value:
        private = save.get("hf_private", bool, False)
        put_upload(draft, save.get("hf_repo_id", str), private.value, push, *[private] * private.is_given)
    save.ignore("hf_repo_id", "hf_private")

    logging = draft.section(process, "logging", LEFTOVERS)
    draft.copy_if_on("train.log_every", logging.get("log_every", int))
    switches = {"tensorboard": process.get("log_dir", str), "wandb": logging.get("use_wandb", bool)}
    if chosen := {name: key for name, key in switches.items() if key.value}:
        draft.put("report.trackers", list(chosen), *chosen.values())
    if "wandb" in chosen:
        draft.copy("report.project", logging.get("project_name", str, "ai-toolkit"))
    logging.ignore("project_name")


def put_samples(draft: Draft, process: Table, train: Table, trigger: str | None, per_step: int) -> None:
    sample = draft.section(process, "sample", LEFTOVERS)
    if (negative := sample.get("neg")).value is False:  # its default, which saved configs spell out
        negative.value = None
    listed = sample.get(sample.first("samples", "prompts"), list, [])
    listed.ignore("its items are listed on their own")
    entries = [_entry(entry, trigger or "") for entry in listed.value]
    tables = draft.tables(sample.file, listed.name, entries, LEFTOVERS)
    if not put_prompts(draft, [(table, sample) for table in tables], _OPTIONS, _references):
        sample.ignore_all("there are no prompts")
        train.ignore("disable_sampling", "skip_first_sample")
        return
    every = sample.get("sample_every", int, 100)
    if (disabled := train.get("disable_sampling", bool)).value:
        disabled.ignore("sample.every is left out")
        every.ignore()
    else:
        draft.put("sample.every", in_optimizer_steps(every, per_step), every)


def _references(scopes: Sequence[Table]) -> list[Key]:
    entry = scopes[0]
    return [entry.get(name, Path) for name in (entry.first("ctrl_img", "ctrl_img_1"), "ctrl_img_2", "ctrl_img_3")]


def _entry(entry: Any, trigger: str) -> Any:
    """A sample's keys, with the flags in its prompt among them."""
    values = {"prompt": entry} if isinstance(entry, str) else entry
    if not (isinstance(values, dict) and isinstance(prompt := values.get("prompt"), str)):
        return values
    return values | parse_prompt(prompt.replace("[trigger]", trigger), _FLAGS)
