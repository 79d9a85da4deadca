"""Environment variables in a config's paths."""

import os
import re
from typing import Annotated, Any, get_args, get_origin

from trainer.base.errors import UsageError
from trainer.config.schema import Section
from trainer.config.schema.values import IS_PATH
from trainer.storage import is_url

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def expand_variables(value: Any, kind: Any, key: str = "") -> Any:
    """A config's plain values of that type, with the variables in its paths replaced."""
    if isinstance(kind, type) and issubclass(kind, Section):
        fields = {name: field.rebuild_annotation() for name, field in kind.model_fields.items()}
        if not isinstance(value, dict):
            return expand_variables(value, fields.get("path"), key)  # a source may be a bare path
        return {name: expand_variables(own, fields.get(name), f"{key}.{name}") for name, own in value.items()}
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated and IS_PATH in parts:
        return _expand(value, key.lstrip(".")) if isinstance(value, str) else value
    if origin is list and isinstance(value, list):
        return [expand_variables(own, parts[0], f"{key}.{number}") for number, own in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {name: expand_variables(own, parts[1], f"{key}.{name}") for name, own in value.items()}
    return expand_variables(value, parts[0], key) if parts else value


def _expand(path: str, key: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        if value := os.environ.get(name := match[1] or match[2]):
            return value
        if match[2] or (name.isupper() and not is_url(path)):
            raise UsageError(f"{key} has ${name}, but that environment variable is not set on this machine.")
        return match[0]  # a part of a name or of a password

    return _VARIABLE.sub(value_of, path)
