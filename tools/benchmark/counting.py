"""Counting the operators, launches and synchronisations in a profile. On any device, they predict GPU step time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

_READS = ("aten::_local_scalar_dense", "aten::nonzero")  # on a GPU, each waits for all work before it
_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize")
_LAUNCHES = ("cudaLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch")


def count_events(events: Iterable[Any]) -> dict[str, float]:
    waits = _WAITS if torch.cuda.is_available() else _READS
    counts = {"operators": 0.0, "synchronisations": 0.0, "launches": 0.0}
    for event in events:
        is_nested = any(caller.startswith("aten::") for caller in _callers(event))
        if event.name.startswith("aten::") and not is_nested:
            counts["operators"] += 1
        if event.name in waits:
            counts["synchronisations"] += 1
        if event.name.startswith(_LAUNCHES):
            counts["launches"] += 1
    return counts


def _callers(event: Any) -> Iterator[str]:
    while event := event.cpu_parent:
        yield event.name
