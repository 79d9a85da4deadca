"""The grid of a comparison: which runs and steps are its rows, and generating its pictures on every rank."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.checkpoint.format import CheckpointMarker
from trainer.checkpoint.output import Output
from trainer.checkpoint.retention import best_of, saved_scores
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config, flatten, plain_config
from trainer.config.loading import config_from
from trainer.export.selection import load_selection, own_snapshot_steps, select_checkpoint
from trainer.families import Family
from trainer.methods.trained import Trained
from trainer.sampling.generator import ImageGenerator, NotFinite
from trainer.sampling.jobs import SampleJob
from trainer.storage import without_secrets

log = logging.getLogger(__name__)

MAX_RUNS = 12
_STEPS_SHOWN = 8
# One loaded model serves all runs, so they must agree on these.
_MODEL_KEYS = (
    "model.prediction_type",
    "model.zero_terminal_snr",
    "model.clip_skip",
    "model.expert",
    "controlnet.layers",
    "controlnet.single_layers",
)


class ComparedRun(NamedTuple):
    name: str
    path: str
    marker: CheckpointMarker
    """The marker of the run's newest checkpoint."""
    steps: list[int]
    """The steps to show."""

    def config(self, storage_options: Mapping[str, Any], overrides: Sequence[str]) -> Config:
        """The config that the run was trained with, pointed at the folder where the run is now."""
        values = plain_config(self.marker.provenance.parsed_config())
        return config_from(values | {"output_dir": self.path, "storage_options": storage_options}, overrides, self.name)

    @property
    def settings(self) -> dict[str, Any]:
        """The values that the run was trained with, by dotted keys such as `lora.rank`."""
        return flatten(plain_config(self.marker.provenance.parsed_config()))


class GridRow(NamedTuple):
    """One step of one run, at one strength."""

    run: int | None
    """The run's place among those compared, or None for the base model."""
    step: int = 0
    strength: float = 0


BASE_ROW = GridRow(None)

Cell = tuple[GridRow, SampleJob]


def open_runs(config: Config, paths: Sequence[str], steps: Sequence[int]) -> list[ComparedRun]:
    """Each run with the checkpoints and snapshots to show: those in `steps`, or else an automatic choice.

    Runs of different base models are refused. `config` serves only to reach the storage.
    """
    paths_by_address = {config.locate(path).address: path for path in paths}
    if len(paths_by_address) > MAX_RUNS:
        raise UsageError(f"Compare at most {MAX_RUNS} runs at a time, not {len(paths_by_address)}.")

    runs = []
    for name, path in zip(_short_names(list(paths_by_address)), paths_by_address.values(), strict=True):
        output = Output(config.locate(path))
        saved = output.checkpoints.steps()
        if not saved:
            raise UsageError(f"{output.root} has no checkpoint. Give the output_dir of a run that has saved one.")
        newest = output.checkpoints.open(saved[-1]).marker
        available = sorted({*saved, *own_snapshot_steps(output, newest)})
        shown = [step for step in available if step in steps] if steps else _choose_steps(available, output)
        if not shown:
            raise UsageError(f"{output.root} has none of these steps, only {', '.join(map(str, available))}.")
        runs.append(ComparedRun(name, path, newest, shown))

    for step in sorted(steps):
        if not any(step in run.steps for run in runs):
            raise UsageError(f"--step: no run has a checkpoint or a snapshot of step {step}.")
    for run in runs[1:]:
        _check_same_base(runs[0], run)
    return runs


def _short_names(addresses: list[str]) -> list[str]:
    """The shortest endings of the paths that tell them apart: `a/out` and `b/out` for /runs/a/out and /runs/b/out."""
    paths = [PurePosixPath(without_secrets(address)).parts for address in addresses]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return addresses


def _choose_steps(steps: list[int], output: Output) -> list[int]:
    """A few evenly spaced steps, and the step with the best validation loss."""
    if len(steps) <= _STEPS_SHOWN:
        return steps
    chosen = {steps[round(position)] for position in np.linspace(0, len(steps) - 1, _STEPS_SHOWN)}
    best = best_of(saved_scores(output))
    if best and best["step"] in steps:
        chosen.add(best["step"])
    log.info("Showing %d of the %d steps of %s. --step chooses others.", len(chosen), len(steps), output.root)
    return sorted(chosen)


def _check_same_base(first: ComparedRun, other: ComparedRun) -> None:
    expected = _model_of(first)
    for what, value in _model_of(other).items():
        if value != expected[what]:
            raise UsageError(
                f"{first.name} and {other.name} have different {what}, so one loaded model cannot serve both. "
                "Compare them apart."
            )


def _model_of(run: ComparedRun) -> dict[str, object]:
    """All that decides which model a run needs loaded, keyed by the words that an error message uses for it."""
    provenance = run.marker.provenance
    settings = run.settings
    return {
        "base models": (provenance.family, provenance.denoiser),
        "methods": settings["method"] == "controlnet",
        **{f"values of {key}": settings[key] for key in _MODEL_KEYS},
    }


def rows_of(runs: Sequence[ComparedRun], strengths: Sequence[float]) -> list[GridRow]:
    """The base model's row, then the adapters' rows, and last those of the runs that overwrite the base weights."""
    numbers = sorted(range(len(runs)), key=lambda number: not runs[number].marker.provenance.adapters)
    strengths = [strength for strength in dict.fromkeys(strengths or [1]) if strength]
    rows = [BASE_ROW]
    for number in numbers:
        rows += [GridRow(number, step, strength) for step, strength in product(runs[number].steps, strengths)]
    return rows


def share_cells(
    rows: Sequence[GridRow], jobs: Sequence[SampleJob], workers: Sequence[int], ranks: int
) -> list[list[Cell]]:
    """Divide the cells among the ranks in `workers`. Each gets neighbouring cells, so that it reads few snapshots."""
    cells = list(product(rows, jobs))
    shares: list[list[Cell]] = [[] for _ in range(ranks)]
    for number, cell in enumerate(cells):
        rank = workers[number * len(workers) // len(cells)]
        shares[rank].append(cell)
    return shares


def generate_grid(
    control: ControlPlane, config: Config, family: Family, runs: Sequence[Config], shares: list[list[Cell]]
) -> Iterator[tuple[Cell, bytes]]:
    """Generate each rank's share, and yield all pictures on rank 0. Each rank has the whole model to itself."""
    generator = ImageGenerator(config, family, control.device)
    rank_pictures = _generate(generator, family, runs, shares[control.rank])
    with activity.phase("sampling", sum(map(len, shares))) as phase:
        for turn in range(max(map(len, shares))):
            pictures = control.gather(next(rank_pictures, b""))
            for share, picture in zip(shares, pictures, strict=False):
                if picture:
                    yield share[turn], picture
            phase.advance(sum(turn < len(share) for share in shares))
    control.barrier()


def _generate(generator: ImageGenerator, family: Family, runs: Sequence[Config], cells: list[Cell]) -> Iterator[bytes]:
    """Each cell's picture, which is empty if it is not finite. The denoiser is loaded once."""
    if not cells:
        return
    jobs_by_row: dict[GridRow, list[SampleJob]] = {}
    for row, job in cells:
        jobs_by_row.setdefault(row, []).append(job)

    # All prompts are encoded before the denoiser loads. A row whose run has trained the text encoders needs its own.
    generator.encode(job for _, job in cells)
    texts_by_row = dict.fromkeys(jobs_by_row, generator.texts)
    for row, jobs in jobs_by_row.items():
        if row.run is not None and runs[row.run].lora.text_encoder:
            generator.texts = {}
            generator.encode(jobs, _load_weights(row, runs, family))
            texts_by_row[row] = generator.texts

    generator.load(Trained())
    for row, jobs in jobs_by_row.items():
        generator.apply(_load_weights(row, runs, family))
        generator.texts = texts_by_row[row]
        for job in jobs:
            try:
                yield generator.generate(job)
            except NotFinite as error:
                log.warning("Step %d at strength %g: %s", row.step, row.strength, error)
                yield b""


def _load_weights(row: GridRow, runs: Sequence[Config], family: Family) -> Trained:
    if row.run is None:
        return Trained(strength=0)
    # In a phase of its own, or each file that is read would count as a picture of the phase "sampling".
    with activity.phase("loading the checkpoint"):
        selection = select_checkpoint(runs[row.run], str(row.step))
        return load_selection(runs[row.run], family, selection).at_strength(row.strength, family)
