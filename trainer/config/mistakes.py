"""Validation errors in the user's terms: the key, the value, and what would be right."""

import difflib
import reprlib
from collections.abc import Iterator
from typing import get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer.config.schema import Config, Section

_NEAR, _VERY_NEAR = 0.75, 0.85  # the first allows two swapped letters among four; the second is for other sections
_EXPECTED = {
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "bool_parsing": "should be true or false",
    "string_type": "should be text (put it in quotes)",
    "string_too_short": "should not be empty",
    "list_type": "should be a list",
    "tuple_type": "should be a list",
}


def describe_mistakes(error: ValidationError, origin: str) -> str:
    return "\n  ".join([f"{origin} is not a valid config:", *map(_describe, error.errors())])


def _describe(mistake: ErrorDetails) -> str:
    key = ".".join(map(str, mistake["loc"]))
    kind, value = mistake["type"], mistake["input"]
    if kind == "extra_forbidden":
        return f"{key} is not a key. {_suggest(mistake['loc'])}"
    if kind == "missing":
        return f"{'model.path' if key == 'model' else key} is required."
    if kind == "model_type":
        expected = f"should be a section with the keys {', '.join(_keys_in(_pattern(mistake['loc'])))}"
    else:
        expected = _EXPECTED.get(kind) or mistake["msg"].split(", ", kind == "value_error")[-1].removeprefix("Input ")
    if isinstance(value, dict) or key.startswith("storage_options") or "://" in str(value):  # may hold secrets
        return f"{key} {expected}.".lstrip()
    return f"{key} {expected}, but is {'empty' if value is None else reprlib.repr(value)}."


def _suggest(location: tuple[str | int, ...]) -> str:
    section, name = _pattern(location[:-1]), str(location[-1]).lower().replace("-", "_")
    prefix = "".join(f"{part}." for part in location[:-1])
    siblings = _keys_in(section)
    known = list(_all_keys())
    if name in known:
        return (
            f"Write it nested, as `{name.replace('.', ': {', 1)}: ...}}`." if "." in name else f"Did you mean {name}?"
        )
    if name == "learning_rate":
        return "Did you mean optimizer.lr?"
    elsewhere = {key.rpartition(".")[2]: key for key in known} | {key: prefix + key for key in siblings}
    for candidates, cutoff in ((siblings, _NEAR), (list(elsewhere), _VERY_NEAR)):
        if nearest := difflib.get_close_matches(name, candidates, n=1, cutoff=cutoff):
            return f"Did you mean {elsewhere[nearest[0]]}?"
    return f"The keys there are {', '.join(siblings)}."


def _pattern(location: tuple[str | int, ...]) -> str:
    return ".".join("0" if isinstance(part, int) else part for part in location)


def _keys_in(section: str) -> list[str]:
    return [name for parent, _, name in (key.rpartition(".") for key in _all_keys()) if parent == section]


def _all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner, index in ((field.annotation, ""), *((item, "0.") for item in get_args(field.annotation))):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _all_keys(inner, f"{prefix}{name}.{index}")
