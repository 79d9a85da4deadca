"""Timeouts for the hub's client, which sets them on downloads but waits for ever for the answers of its API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub

_ANSWER_SECONDS = 60


@contextmanager
def hub_timeouts(seconds: float | None = None) -> Iterator[None]:
    """Within the block, a request that has no timeout of its own fails once the hub has been silent for so long."""

    def limit(request: Any) -> None:
        own = request.extensions["timeout"]
        request.extensions["timeout"] = {stage: own[stage] or seconds or _ANSWER_SECONDS for stage in own}

    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)
