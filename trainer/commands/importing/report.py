"""The report of an import, and the text of the new config, which ends with that report in comments."""

import json
import math
import textwrap
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.commands.importing.draft import BLANK, Draft
from trainer.config.loading import MAX_BYTES
from trainer.config.parsing import parse_yaml
from trainer.config.schema import Config

_MAX_NAME_LENGTH = 200
_LINE_WIDTH = 116


@dataclass(frozen=True)
class Omission:
    key: str
    reason: str


@dataclass(frozen=True)
class ImportReport:
    """What `import --json` prints. Each imported key is in exactly one of `carried`, `not_carried` and `needless`."""

    config: str
    trainer: str
    files: list[str]
    carried: dict[str, list[str]]
    """The keys of ours that each of the other trainer's keys has set."""
    not_carried: list[Omission]
    needless: list[Omission]
    fill_in: list[str]
    """The keys of ours that the user must still give a value."""
    notes: list[str]


def report_of(draft: Draft, out: Path) -> ImportReport:
    """The report on a finished draft, which is to be written to `out`."""
    carried = {}
    not_carried = []
    needless = []
    for section in draft.opened_sections:
        for key in section.settled_keys():
            if key.why_lost:
                name = key.name if key.is_given else f"{key.name} (its default)"
                not_carried.append(Omission(name, key.why_lost))
            elif key.carried_to:
                carried[key.name] = key.carried_to
            elif key.why_needless:
                needless.append(Omission(key.name, key.why_needless))
    return ImportReport(
        config=str(out),
        trainer=draft.trainer,
        files=[str(file) for file in draft.files_read],
        carried=carried,
        not_carried=not_carried,
        needless=needless,
        fill_in=[our_key for our_key, path in draft.required_paths().items() if path == BLANK],
        notes=list(dict.fromkeys(draft.notes)),
    )


def describe(report: ImportReport, *, in_full: bool = False) -> list[str]:
    """The report as lines of text. A saved config has hundreds of needless keys, so only `in_full` names them all."""
    lines = [f"Carried over {count(len(report.carried), 'key')}."]
    lines += _paragraph("Not needed here:", _by_reason(report.needless, in_full=in_full))
    lost = _by_reason(report.not_carried, in_full=True)
    lines += _paragraph("Not carried over, or only in part, so results may differ:", lost)
    lines += _paragraph("Notes:", report.notes)
    if report.fill_in:
        lines += ["", f"Before you train, replace {BLANK} in: {', '.join(report.fill_in)}"]
    return lines


def _by_reason(omissions: list[Omission], *, in_full: bool) -> list[str]:
    """One item for each reason, which names the keys that it applies to."""
    keys_by_reason: dict[str, list[str]] = {}
    for omission in omissions:
        keys_by_reason.setdefault(omission.reason, []).append(omission.key[:_MAX_NAME_LENGTH])
    name_keys = ", ".join if in_full else name_some
    return [f"{name_keys(keys)}: {reason}" for reason, keys in keys_by_reason.items()]


def _paragraph(title: str, items: list[str]) -> list[str]:
    if not items:
        return []
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    lines = ["", title]
    for item in items:
        lines += wrapper.wrap(_one_line(item))
    return lines


class _ConfigDumper(yaml.SafeDumper):
    """Writes YAML without aliases, and a list of single words on one line."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # Only double quotes keep every kind of line break as it is.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        is_short = not any(isinstance(item, dict) or " " in str(item) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_text)
_ConfigDumper.add_representer(list, _ConfigDumper.represent_items)


def render(values: dict[str, Any], report: ImportReport) -> bytes:
    """The new config file. One that would be too large to load again is refused."""
    too_large = UsageError(f"{report.files[0]} would give a config of more than 1 MiB, which is the most that is read.")
    # Measured piece by piece before it is written, since every source repeats the values that it inherits.
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(values)
    if any(size > 2 * MAX_BYTES for size in accumulate(map(len, pieces))):
        raise too_large

    head = [
        _one_line(f"Imported from {report.trainer}: {', '.join(report.files)}"),
        "Paths are relative to the working folder. What was not carried over is listed at the end.",
    ]
    ordered = {name: values[name] for name in Config.model_fields if name in values}
    body = yaml.dump(ordered, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True, width=math.inf)
    text = f"{_comments(head)}{body}\n{_comments(describe(report, in_full=True))}"
    if len(text.encode()) > MAX_BYTES:
        raise too_large
    parse_yaml(text, report.config)  # which refuses too many values
    return text.encode()


def _one_line(text: str) -> str:
    """Escape unprintable characters, so that a key's name cannot end a YAML comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _comments(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
