"""Keeping credentials out of everything that is printed or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SCHEME = r"(\w\w://?+)"  # a URL that was taken for a `Path` has lost a slash
_USER = re.compile(rf"{_SCHEME}(?:[^/\s:]+:(?!\d+/)[^\s@]*@(?:[^/\s]*@)?|[^/\s]*@)")  # a password may hold a slash
_QUERY = re.compile(rf"({_SCHEME}[^\s?]*)\?[^\s'\"]*=[^\s'\"]*?(?=[.,:;)]*(?:[\s'\"]|$))")
_HARMLESS_OPTIONS = ("endpoint_url", "region_name", "profile")


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """`text` without the users, passwords and signed queries of its URLs, and without any value of `options`."""
    text = _QUERY.sub(r"\1", _USER.sub(r"\1", text))
    for secret in sorted(_texts_in(options or {}), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str) and value and key not in _HARMLESS_OPTIONS:
            yield value
