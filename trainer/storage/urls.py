"""URLs, and keeping their credentials out of everything that is printed or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER = re.compile(r"(?<=://)[^/\s]*@|(?<=://)[^/\s:]+:(?!\d+/)[^\s@]*@")  # a password may hold a slash
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
_HARMLESS_OPTIONS = ("endpoint_url", "region_name", "profile")
_PUBLIC_PROTOCOLS = ("hf", "http", "https")


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """`text` without the users, passwords and signed queries of its URLs, and without any value of `options`."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted(_texts_in(options or {}), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for a URL: the top-level ones, then those under each prefix of the URL, such as `s3://photos`."""
    is_public = url.partition("://")[0] in _PUBLIC_PROTOCOLS  # a store's keys must not be sent to a web server
    chosen = {} if is_public else {key: value for key, value in options.items() if "://" not in key}
    for prefix in sorted(key for key in options if "://" in key):
        if f"{url}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/"):
            chosen |= options[prefix]
    return chosen


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str) and value and key not in _HARMLESS_OPTIONS:
            yield value
