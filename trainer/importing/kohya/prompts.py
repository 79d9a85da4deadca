"""kohya's file of sample prompts, where each prompt has options of its own."""

from pathlib import Path
from typing import Any

from trainer.config.loading import read_config_text
from trainer.errors import UsageError
from trainer.importing.draft import Draft
from trainer.importing.files import read_document
from trainer.importing.keys import Key, Leftovers, inherited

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
}
_OPTIONS = (
    ("width", int, "sample.width"),
    ("height", int, "sample.height"),
    ("sample_steps", int, "sample.steps"),
    ("negative_prompt", str, "sample.negative_prompt"),
)


def put_prompts(draft: Draft, key: Key, family: str) -> bool:
    if not (file := draft.follow(key, is_required=False)):
        return False
    shared, entries = _read(file)
    general = draft.table(file, f"{key.name}.", shared, _LEFTOVERS)
    tables = [
        draft.table(file, f"{key.name}.{index}.", _parse(entry) if isinstance(entry, str) else entry, _LEFTOVERS)
        for index, entry in enumerate(entries)
    ]
    prompts = [inherited((table, general), "prompt", str, "") for table in tables]
    if not (prompts and draft.put("sample.prompts", [prompt.value for prompt in prompts], *prompts)):
        return False
    # Older versions took FLUX's embedded guidance from --l.
    has_own = family == "flux" and any(table.has("guidance_scale") for table in (general, *tables))
    for name, kind, path in (*_OPTIONS, ("guidance_scale" if has_own else "scale", float, "sample.guidance")):
        given = [option for table in tables if (option := inherited((table, general), name, kind)).is_given]
        for option in given:
            if option.value != given[0].value:
                option.lose("all prompts share their options here, which follow the first")
        if given:
            draft.put(path, given[0].value, *given)
    return True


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


def _parse(line: str) -> dict[str, str]:
    prompt, *options = line.split(" --")
    pairs = (option.strip().partition(" ") for option in options)
    return {_LETTERS.get(name.lower(), name): value.strip() for name, _, value in pairs} | {"prompt": prompt.strip()}
