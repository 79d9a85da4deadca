"""Reading another trainer's config files, and finding the files that they name."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from trainer.config.loading import read_config_text
from trainer.errors import UsageError
from trainer.text import check_nesting

REPEATED = " (the earlier one)"
_JSON_START = re.compile(r'\s*(\{|\[\s*(\{|\]|"[^"]*"\s*,|"[^"]*"\s*\]\s*$))')  # a TOML section also begins with [
_MAX_TAIL_PARTS = 4


def read_document(file: Path) -> tuple[dict[str, Any] | list[Any], bool]:
    """The file's values, and whether it is JSON rather than TOML."""
    text = read_config_text(file)
    is_json = file.suffix.lower() == ".json" or bool(_JSON_START.match(text))
    try:
        document = json.loads(text, object_pairs_hook=_keep_repeated) if is_json else tomllib.loads(text)
        check_nesting(document)
    except ValueError as error:
        hint = " Write paths with / in place of \\." if re.search("escape|hex", str(error)) else ""
        raise UsageError(f"{file} is not valid {'JSON' if is_json else 'TOML'}: {error}.{hint}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply.") from None
    if not isinstance(document, dict | list):
        raise UsageError(f"{file} should hold keys and their values.")
    return document, is_json


def find_named(path: str, naming: Path) -> Path | None:
    """Find `path` from the working folder, or else near the file that names it, since configs move between machines."""
    parts = [part for part in path.split("/") if part]
    tails = ["/".join(parts[-length:]) for length in range(_MAX_TAIL_PARTS, 0, -1)]
    folder = naming.absolute().parent
    near = [base / tail for tail in tails for base in (folder, folder.parent)]
    # os.path, because Path raises for a name that is too long or a user who is unknown
    candidates = [Path(os.path.expanduser(path)), *near]  # noqa: PTH111
    return next(filter(os.path.isfile, candidates), None)


def _keep_repeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            values[name + REPEATED] = values[name]
        values[name] = value
    return values
