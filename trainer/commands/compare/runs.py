"""The runs to compare, and the rows of their grid: a step of a run, at a strength."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from trainer.base.errors import UsageError
from trainer.checkpoint.format import Marker
from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import best_of, saved_scores
from trainer.checkpoint.snapshots import own_snapshot_steps
from trainer.config import Config, flatten, plain_config
from trainer.config.loading import config_from
from trainer.storage import without_secrets

log = logging.getLogger(__name__)

MAX_RUNS = 12
_STEPS_SHOWN = 8
_OF_THE_MODEL = (
    *("model.prediction_type", "model.zero_terminal_snr", "model.clip_skip", "model.expert"),
    *("controlnet.layers", "controlnet.single_layers"),
)


class Run(NamedTuple):
    name: str
    path: str
    marker: Marker
    """That of its newest checkpoint."""
    steps: list[int]
    """The steps to show."""

    def config(self, storage_options: Mapping[str, Any], overrides: Sequence[str]) -> Config:
        values = plain_config(self.marker.provenance.parsed_config())
        return config_from(values | {"output_dir": self.path, "storage_options": storage_options}, overrides, self.name)

    @property
    def settings(self) -> dict[str, Any]:
        return flatten(plain_config(self.marker.provenance.parsed_config()))


class Row(NamedTuple):
    run: int | None
    """The run's place among those compared, or None for the base model."""
    step: int = 0
    strength: float = 0


def open_runs(config: Config, paths: Sequence[str], steps: Sequence[int]) -> list[Run]:
    """`config` only reaches the storage. Without `steps`, some of each run's are chosen."""
    if len(places := {config.locate(path).address: path for path in paths}) > MAX_RUNS:
        raise UsageError(f"Compare at most {MAX_RUNS} runs at a time, not {len(places)}.")
    runs = []
    for name, path in zip(_names_of(list(places)), places.values(), strict=True):
        output = Output(config.locate(path))
        if not (saved := output.checkpoints.steps()):
            raise UsageError(f"{output.root} has no checkpoint. Give the output_dir of a run that has saved one.")
        newest = output.checkpoints.open(saved[-1]).marker
        known = sorted({*saved, *own_snapshot_steps(output, newest)})
        if not (shown := [step for step in known if step in steps] if steps else _spread(known, output)):
            raise UsageError(f"{output.root} has none of these steps, only {', '.join(map(str, known))}.")
        runs.append(Run(name, path, newest, shown))
    if missing := sorted(set(steps) - {step for run in runs for step in run.steps}):
        raise UsageError(f"--step: no run has a checkpoint or a snapshot of step {missing[0]}.")
    for run in runs[1:]:
        _check_same_base(runs[0], run)
    return runs


def rows_of(runs: Sequence[Run], strengths: Sequence[float]) -> list[Row]:
    """The base model, the adapters, and last what overwrites the base model's weights."""
    numbers = sorted(range(len(runs)), key=lambda number: not runs[number].marker.provenance.adapters)
    scaled = [strength for strength in dict.fromkeys(strengths or [1]) if strength]
    return [Row(None), *(Row(n, step, strength) for n in numbers for step in runs[n].steps for strength in scaled)]


def _names_of(addresses: list[str]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [PurePosixPath(without_secrets(address)).parts for address in addresses]
    endings = (["/".join(own[-length:]) for own in parts] for length in range(1, max(map(len, parts)) + 1))
    return next((names for names in endings if len(set(names)) == len(names)), addresses)


def _spread(steps: list[int], output: Output) -> list[int]:
    if len(steps) <= _STEPS_SHOWN:
        return steps
    chosen = {steps[round(at)] for at in np.linspace(0, len(steps) - 1, _STEPS_SHOWN)}
    chosen |= {(best_of(saved_scores(output)) or {"step": 0})["step"]} & set(steps)
    log.info("Showing %d of the %d steps of %s. --step chooses others.", len(chosen), len(steps), output.root)
    return sorted(chosen)


def _check_same_base(first: Run, other: Run) -> None:
    def base_of(run: Run) -> dict[str, object]:
        own, settings = run.marker.provenance, run.settings
        base = {"base models": (own.family, own.denoiser), "methods": settings["method"] == "controlnet"}
        return base | {f"values of {key}": settings[key] for key in _OF_THE_MODEL}

    ours, theirs = base_of(first), base_of(other)
    if what := next((key for key in ours if ours[key] != theirs[key]), None):
        raise UsageError(
            f"{first.name} and {other.name} have different {what}, so one loaded model cannot serve both. "
            "Compare them apart."
        )
