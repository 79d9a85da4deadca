"""Converting sample prompts. The other trainers give each prompt its own options, and here all share them."""

from collections.abc import Mapping, Sequence

from trainer.importing.draft import Draft, Row
from trainer.importing.keys import Table, inherited


def put_prompts(draft: Draft, samples: Sequence[Sequence[Table]], options: Sequence[Row]) -> bool:
    """Convert the samples, each given as its own table followed by those that it inherits from."""
    prompts = [inherited(scopes, "prompt", str, "") for scopes in samples]
    if not (prompts and draft.put("sample.prompts", [prompt.value for prompt in prompts], *prompts)):
        return False
    for name, kind, default, path in options:
        keys = [key for scopes in samples if (key := inherited(scopes, name, kind, default)).value is not None]
        for key in keys:
            if key.value != keys[0].value:
                key.lose("all prompts share their options here, which follow the first")
        if keys:
            draft.put(path, keys[0].value, *keys)
    return True


def parse_prompt(line: str, names: Mapping[str, str]) -> dict[str, str]:
    """Split `a dog --w 768` into the prompt and its options, whose flags `names` spells out."""
    prompt, *options = line.split(" --")
    pairs = (option.strip().partition(" ") for option in options)
    return {names.get(flag.lower(), flag): value.strip() for flag, _, value in pairs} | {"prompt": prompt.strip()}
