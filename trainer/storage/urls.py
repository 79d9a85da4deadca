"""URLs, and the options that belong to each."""

from collections.abc import Mapping
from typing import Any

_PUBLIC_PROTOCOLS = ("hf", "http", "https")


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for a URL: the top-level ones, then those under each prefix of the URL, such as `s3://photos`."""
    is_public = url.partition("://")[0] in _PUBLIC_PROTOCOLS  # a store's keys must not be sent to a web server
    chosen = {} if is_public else {key: value for key, value in options.items() if "://" not in key}
    for prefix in sorted(key for key in options if "://" in key):
        if f"{url}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/"):
            chosen |= options[prefix]
    return chosen
