"""Reading another trainer's config files, and finding the files that they name."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal

from trainer.base.errors import UsageError
from trainer.base.text import MAX_NESTING, check_nesting
from trainer.config.loading import read_config_text
from trainer.config.parsing import parse_yaml

Document = dict[str, Any] | list[Any]
Syntax = Literal["JSON", "TOML", "YAML"]

REPEATED = " (the earlier one)"
_JSON_START = re.compile(r'\s*(\{|\[\s*(\{|\]|"[^"]*"\s*,|"[^"]*"\s*\]\s*$))')  # a TOML section also begins with [
_YAML_START = re.compile(r"""(?:\s|#.*)*+(---|["']?[\w.-]+["']? *:\s)""")
# tomllib takes memory by the square of the number of parts in a dotted key.
_TOML_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_TOML_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_TOML_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}", re.MULTILINE)
_MAX_TAIL_PARTS = 4


def read_document(file: Path) -> tuple[Document, Syntax]:
    text = read_config_text(file)
    syntax = _syntax_of(text, file.suffix.lower())
    try:
        document = _parse(text, syntax, file)
        check_nesting(document)
    except ValueError as error:
        hint = " Write paths with / in place of \\." if re.search("escape|hex", str(error)) else ""
        raise UsageError(f"{file} is not valid {syntax}: {error}.{hint}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply.") from None
    if not isinstance(document, dict | list):
        raise UsageError(f"{file} should hold keys and their values.")
    return document, syntax


def find_named(path: str, naming: Path) -> Path | None:
    """Find `path` from the working folder, or else near the file that names it, since configs move between machines."""
    parts = [part for part in path.split("/") if part]
    tails = ["/".join(parts[-length:]) for length in range(_MAX_TAIL_PARTS, 0, -1)]
    folder = naming.absolute().parent
    near = [base / tail for tail in tails for base in (folder, folder.parent)]
    # os.path, because Path raises for a name that is too long or a user who is unknown
    candidates = [Path(os.path.expanduser(path)), *near]  # noqa: PTH111
    return next(filter(os.path.isfile, candidates), None)


def _syntax_of(text: str, suffix: str) -> Syntax:
    if suffix == ".json" or _JSON_START.match(text):
        return "JSON"
    return "YAML" if suffix in (".yaml", ".yml") or (suffix != ".toml" and _YAML_START.match(text)) else "TOML"


def _parse(text: str, syntax: Syntax, file: Path) -> Any:
    if syntax == "JSON":
        return json.loads(text, object_pairs_hook=_keep_repeated)
    if syntax == "TOML":
        if _DEEP_TOML_KEY.search(text):
            raise ValueError("it is nested too deeply")
        return tomllib.loads(text)
    return parse_yaml(text, str(file))


def _keep_repeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            values[name + REPEATED] = values[name]
        values[name] = value
    return values
