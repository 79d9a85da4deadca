"""Keeping credentials out of everything that is printed or stored, and control characters off the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"
"""The text that is printed or stored in place of a credential."""

_SCHEME = r"(\w\w://?+)"  # a URL that was taken for a `Path` has lost a slash
_USER = re.compile(rf"{_SCHEME}(?:[^/\s:]+:(?!\d+/)[^\s@]*@(?:[^/\s]*@)?|[^/\s]*@)")  # a password may hold a slash
_QUERY = re.compile(rf"({_SCHEME}[^\s?]*)\?[^\s'\"]*=[^\s'\"]*?(?=[.,:;)]*(?:[\s'\"]|$))")
_HARMLESS_OPTIONS = ("endpoint_url", "region_name", "profile")
_SECRET_NAME = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)
# ASCII's and Latin-1's control characters, Unicode's line separators, and the marks that reorder a line's text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_INDENT = "  "


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """`text` without the users, passwords and signed queries of its URLs, and without any value of `options`."""
    text = _USER.sub(r"\1", text)
    text = _QUERY.sub(r"\1", text)
    for secret in sorted(_texts_in(options or {}), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str) and value and key not in _HARMLESS_OPTIONS:
            yield value


def without_plugin_secrets(option: Any, name: str = "") -> Any:
    """A plug-in's options as they may be stored: with their names, numbers and switches, but none of their text.

    A credential can be under any name, such as `headers.Authorization`, or be part of a webhook's URL. So all text is
    hidden, and a name matters only for a credential that happens to be all digits.
    """
    if isinstance(option, dict):
        return {key: without_plugin_secrets(value, key) for key, value in option.items()}
    if isinstance(option, list):
        return [without_plugin_secrets(item, name) for item in option]
    is_number = type(option) in (int, float)
    if isinstance(option, str) or (is_number and _SECRET_NAME.search(name)):
        return HIDDEN
    return option


def hidden_keys(option: Any, key: str) -> list[str]:
    """The dotted keys, at or below `key`, whose values `without_plugin_secrets` has replaced."""
    if not isinstance(option, dict | list):
        return [key] if option == HIDDEN else []
    items = option.items() if isinstance(option, dict) else enumerate(option)
    keys = []
    for name, value in items:
        keys += hidden_keys(value, f"{key}.{name}")
    return keys


def printable_line(text: str) -> str:
    """`text` on one line, with its control characters escaped, so that a file's name cannot steer a terminal."""
    text = text.encode(errors="backslashreplace").decode()
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(message: str) -> str:
    """The message with its control characters escaped, and with every line but the first indented.

    The indent keeps a file's name that holds a line break from passing for a message of its own.
    """
    first, *others = map(printable_line, message.split("\n"))
    indented = (line if line.startswith(_INDENT) else _INDENT + line for line in others)
    return "\n".join([first, *indented])
