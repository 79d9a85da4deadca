"""Rendering the imported config as YAML, and the import report as text."""

import json
import math
import textwrap
from itertools import accumulate
from typing import Any

import yaml

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.commands.importing.draft import BLANK, Imported, Omission
from trainer.config.loading import MAX_BYTES
from trainer.config.parsing import parse_yaml
from trainer.config.schema import Config

_MAX_NAME_LENGTH = 200


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # Only double quotes keep every kind of line break as it is.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        is_short = not any(isinstance(item, dict) or " " in str(item) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def render(values: dict[str, Any], result: Imported) -> bytes:
    too_large = UsageError(f"{result.files[0]} would give a config of more than 1 MiB, which is the most that is read.")
    # Measured piece by piece before it is written, since every source repeats the values that it inherits.
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(values)
    if any(size > 2 * MAX_BYTES for size in accumulate(map(len, pieces))):
        raise too_large
    ordered = {name: values[name] for name in Config.model_fields if name in values}
    body = yaml.dump(ordered, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    head = [
        _one_line(f"Imported from {result.trainer}: {', '.join(result.files)}"),
        "Paths are relative to the working folder. What was not carried over is listed at the end.",
    ]
    text = f"{_comments(head)}{body}\n{_comments(describe(result, in_full=True))}"
    if len(text.encode()) > MAX_BYTES:
        raise too_large
    parse_yaml(text, result.config)  # which limits the number of values
    return text.encode()


def describe(result: Imported, *, in_full: bool = False) -> list[str]:
    """The report. A saved config has hundreds of keys that are not needed, so only a full report names them all."""
    lines = [f"Carried over {count(len(result.carried), 'key')}."]
    lines += _grouped("Not needed here:", result.needless, in_full=in_full)
    lines += _grouped("Not carried over, or only in part, so results may differ:", result.not_carried, in_full=True)
    if result.notes:
        lines += ["", "Notes:", *(line for note in result.notes for line in _wrapped(note))]
    if result.fill_in:
        lines += ["", f"Before you train, replace {BLANK} in: {', '.join(result.fill_in)}"]
    return lines


def _grouped(title: str, omissions: list[Omission], *, in_full: bool) -> list[str]:
    names: dict[str, list[str]] = {}
    for omission in omissions:
        names.setdefault(omission.reason, []).append(omission.key[:_MAX_NAME_LENGTH])
    items = [f"{', '.join(keys) if in_full else name_some(keys)}: {reason}" for reason, keys in names.items()]
    lines = [line for item in items for line in _wrapped(item)]
    return ["", title, *lines] if lines else []


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        _one_line(text),
        116,
        initial_indent="- ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _one_line(text: str) -> str:
    """Escape unprintable characters, so that a key's name cannot end a YAML comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _comments(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
