"""kohya's file of sample prompts, where each prompt has options of its own."""

from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import Key, Leftovers, inherited
from trainer.commands.importing.prompts import parse_prompt, put_prompts
from trainer.config.loading import read_config_text

_LEFTOVERS = Leftovers({}, {"samples take their seeds from `seed`": "seed"}, {})
_LETTERS = {
    "w": "width",
    "h": "height",
    "d": "seed",
    "s": "sample_steps",
    "l": "scale",
    "g": "guidance_scale",
    "n": "negative_prompt",
    "ss": "sample_sampler",
    "cn": "controlnet_image",
}
_OPTIONS = (
    ("width", int, None, "sample.width"),
    ("height", int, None, "sample.height"),
    ("sample_steps", int, None, "sample.steps"),
    ("negative_prompt", str, None, "sample.negative_prompt"),
)


def put_prompts_file(draft: Draft, key: Key, family: str) -> bool:
    if not (file := draft.follow(key, is_required=False)):
        return False
    shared, entries = _read(file)
    general = draft.table(file, f"{key.name}.", shared, _LEFTOVERS)
    entries = [parse_prompt(entry, _LETTERS) if isinstance(entry, str) else entry for entry in entries]
    tables = draft.tables(file, key.name, entries, _LEFTOVERS)
    # Older versions took FLUX's embedded guidance from --l.
    has_own = family == "flux" and any(table.has("guidance_scale") for table in (general, *tables))
    guidance = ("guidance_scale" if has_own else "scale", float, None, "sample.guidance")
    samples = [(table, general) for table in tables]
    return put_prompts(
        draft, samples, (*_OPTIONS, guidance), lambda scopes: [inherited(scopes, "controlnet_image", Path)]
    )


def _read(file: Path) -> tuple[dict[str, Any], list[Any]]:
    if file.suffix.lower() not in (".toml", ".json"):
        lines = (line.strip() for line in read_config_text(file).split("\n"))
        return {}, [line for line in lines if line and not line.startswith("#")]
    document, _ = read_document(file)
    if isinstance(document, list):
        return {}, document
    shared = document.pop("prompt", None)
    if not (isinstance(shared, dict) and isinstance(entries := shared.pop("subset", None), list)):
        raise UsageError(f"{file} should hold a list of prompts, or [[prompt.subset]] sections.")
    return document | shared, entries
