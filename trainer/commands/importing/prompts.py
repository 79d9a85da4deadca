"""Converting sample prompts. The other trainers give each prompt its own options, and here all share them."""

from collections.abc import Callable, Mapping, Sequence

from trainer.commands.importing.draft import Draft, Row
from trainer.commands.importing.keys import Key, Table, inherited
from trainer.commands.importing.pairs import NO_REFERENCE


def put_prompts(
    draft: Draft,
    samples: Sequence[Sequence[Table]],
    options: Sequence[Row],
    references: Callable[[Sequence[Table]], list[Key]] = lambda _: [],
) -> bool:
    """Convert the samples, each given as its own table followed by those that it inherits from."""
    samples = _put_texts(draft, [(scopes, references(scopes)) for scopes in samples])
    if not samples:
        return False
    for name, kind, default, path in options:
        keys = [key for scopes in samples if (key := inherited(scopes, name, kind, default)).value is not None]
        for key in keys:
            if key.value != keys[0].value:
                key.lose("all prompts share their options here, which follow the first")
        if keys:
            draft.put(path, keys[0].value, *keys)
    return True


def _put_texts(draft: Draft, samples: Sequence[tuple[Sequence[Table], list[Key]]]) -> list[Sequence[Table]]:
    """Convert the prompts with their references, and return the samples that are kept."""
    kept, plain, paired, most = [], [], [], draft.reference_counts[-1]
    for scopes, references in samples:
        prompt, given = inherited(scopes, "prompt", str, ""), [key for key in references if key.value]
        for key in given[most:]:
            key.lose("the model takes no further reference" if most else "the model takes no reference")
        if given[:most]:
            paired.append((prompt, given[:most]))
        elif draft.needs_references:
            prompt.lose(NO_REFERENCE)
            scopes[0].lose_all(NO_REFERENCE)
            continue
        else:
            plain.append(prompt)
        kept.append(scopes)
    pairs = [{"prompt": prompt.value, "references": [key.value for key in keys]} for prompt, keys in paired]
    has_pairs = draft.put("sample.pairs", pairs or None, *(key for prompt, keys in paired for key in (prompt, *keys)))
    return kept if draft.put("sample.prompts", [key.value for key in plain] or None, *plain) or has_pairs else []


def parse_prompt(line: str, names: Mapping[str, str]) -> dict[str, str]:
    """Split `a dog --w 768` into the prompt and its options, whose flags `names` spells out."""
    prompt, *options = line.split(" --")
    pairs = (option.strip().partition(" ") for option in options)
    return {names.get(flag.lower(), flag): value.strip() for flag, _, value in pairs} | {"prompt": prompt.strip()}
