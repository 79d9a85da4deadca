"""`steadytune compare`: runs, their steps and strengths side by side, on one rank or many."""

import io
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from trainer.base import activity
from trainer.base.devices import release_memory
from trainer.base.errors import UsageError
from trainer.base.text import as_file_name, count
from trainer.checkpoint.format import MARKER, Marker
from trainer.checkpoint.output import Output
from trainer.checkpoint.overrides import READ_BY_COMPARE, check_overrides
from trainer.checkpoint.selection import Selection, check_base, check_strength
from trainer.cluster.control_plane import ControlPlane, join_job
from trainer.cluster.memory import explaining_oom
from trainer.commands.compare.grid import generate_grid, share_cells
from trainer.commands.compare.page import Comparison
from trainer.commands.compare.runs import Row, Run, open_runs, rows_of
from trainer.commands.compare.scores import Embedder, diversity_of, score
from trainer.commands.compare.subjects import Subjects
from trainer.config import Config, with_values
from trainer.config.loading import config_from
from trainer.data.clips import videos
from trainer.families import Family, stored_networks
from trainer.families.loading.fingerprints import require_same_weights
from trainer.sampling.generator import WAYS_TO_SAVE
from trainer.sampling.jobs import plan_jobs, with_prompts
from trainer.storage import Location, write_beside
from trainer.storage.placing import write_over

log = logging.getLogger(__name__)

MAX_PICTURES = 5000
_PAGE, _DATA = "index.html", "comparison.json"
_SIGNS = {_PAGE: b'id="advice"', _DATA: b'"recommended":'}  # which every comparison's files hold
_FEWEST_SCORED = 4  # pictures in a row


@dataclass(frozen=True)
class Request:
    folders: Sequence[str]
    out: str
    prompts: Sequence[str] | None = None
    references: Sequence[str] | None = None
    strengths: Sequence[float] = ()
    steps: Sequence[int] = ()
    score_model: str | None = None
    overrides: Sequence[str] = ()
    storage_options: Mapping[str, Any] = field(default_factory=dict)


def compare(request: Request) -> dict[str, Any]:
    """Write the page, and return what it shows. Only rank 0 writes."""
    for strength in request.strengths:
        check_strength(strength)
    if request.strengths and not any(request.strengths):
        raise UsageError("--strength 0 is the base model, which is always shown. Give another strength too.")
    # Until the runs are open, this stands in for a config: it says how to reach them, and where incidents go.
    values = {"output_dir": request.out, "model": {"path": "unknown"}, "storage_options": request.storage_options}
    job = config_from(
        values, [own for own in request.overrides if own.startswith(("distributed.", "storage"))], "--set"
    )
    with join_job(job) as control:
        out = job.locate(job.output_dir)
        control.on_rank0(lambda: _check_out(out))
        runs = control.on_rank0(lambda: open_runs(job, request.folders, request.steps), list[Run])
        configs = [run.config(request.storage_options, request.overrides) for run in runs]
        for run, run_config in zip(runs, configs, strict=True):
            check_overrides("compare", run_config, request.overrides, READ_BY_COMPARE, run.marker)
        config, family = _open_model(request, runs, configs)
        comparison = Comparison(runs, configs, rows_of(runs, request.strengths), plan_jobs(config, family))
        if (pictures := len(comparison.rows) * len(comparison.jobs)) > MAX_PICTURES:
            raise UsageError(f"That is {pictures:,} pictures, over the limit of {MAX_PICTURES:,}. Choose with --step.")
        scorers: list[tuple[Embedder, Subjects]] = []
        if path := request.score_model:
            control.on_rank0(lambda: scorers.append((Embedder(path), Subjects(configs, family))))
        require_same_weights(family.files, stored_networks(family), control)
        check_base(runs[0].marker, config, family)

        log.info("Generating %s in %s", count(pictures, "picture"), count(len(comparison.rows), "row"))
        shares = share_cells(comparison.rows, comparison.jobs, _ranks_that_see(runs, configs, control), control.size)
        with explaining_oom(WAYS_TO_SAVE):
            for (row, own), data in generate_grid(control, config, family, configs, shares):
                folder = _folder_of(row, runs)
                comparison.files[row, own] = f"{folder}/{write_beside(out / folder, own.file, data)}"
        release_memory()
        for scorer in scorers:
            _add_scores(comparison, out, *scorer, control.device)
        return control.on_rank0(lambda: _write(comparison, out), dict[str, Any])


def _check_out(out: Location) -> None:
    for name, sign in _SIGNS.items():
        if (out / name).info() and sign not in (out / name).read():
            raise UsageError(f"{out / name} is not an earlier comparison's. Choose another folder with --out.")
    Output(out).check_writable()


def _open_model(request: Request, runs: Sequence[Run], configs: Sequence[Config]) -> tuple[Config, Family]:
    """The first run's model and `sample` keys."""
    config = with_prompts(configs[0], request.prompts, request.references)
    changes: dict[str, object] = {}
    if any(own.trained_kind in ("dora", "full") for own in configs):  # which need the plain weights
        changes |= {"train.quantise": "none", "train.offload_blocks": 0}
    if request.score_model and not any(own.startswith("sample.images") for own in request.overrides):
        enough = math.ceil(_FEWEST_SCORED / max(len(config.sample.every_prompt), 1))
        changes["sample.images"] = max(config.sample.images, enough)
    return Selection(label="", marker=runs[0].marker).open_model(with_values(config, changes, runs[0].name))


def _ranks_that_see(runs: Sequence[Run], configs: Sequence[Config], control: ControlPlane) -> list[int]:
    """Another host may have an older run under the same path."""
    newest = [
        Output.of(config).checkpoints.at(run.marker.step) / MARKER for run, config in zip(runs, configs, strict=True)
    ]
    sees = all(
        file.info() and Marker.decode(file.read(), file) == run.marker for run, file in zip(runs, newest, strict=True)
    )
    seen = control.all_gather(control.is_rank0 or sees, bool)
    if not all(seen):
        log.info("Only %d of %d ranks see the runs, so only they generate", sum(seen), control.size)
    return [rank for rank, sees in enumerate(seen) if sees]


def _folder_of(row: Row, runs: Sequence[Run]) -> str:
    if row.run is None:
        return "base"
    return f"{as_file_name(runs[row.run].name)}/step-{row.step}-strength-{row.strength:g}"


def _add_scores(
    comparison: Comparison, out: Location, embedder: Embedder, subjects: Subjects, device: torch.device
) -> None:
    def read(file: str) -> Image.Image:
        data = io.BytesIO((out / file).read())
        return next(videos.pictures(data)) if file.endswith(".mp4") else Image.open(data)

    with activity.phase("scoring", len(subjects) + len(comparison.files)):
        training = embedder.embed(subjects.pictures(), device)
        comparison.training_images, comparison.training_diversity = subjects.names, diversity_of(training)
        for row in comparison.rows:
            if files := [file for job in comparison.jobs if (file := comparison.files.get((row, job)))]:
                comparison.scores[row] = score(embedder.embed(map(read, files), device), training)


def _write(comparison: Comparison, out: Location) -> dict[str, Any]:
    result: dict[str, Any] = {"page": str(out / _PAGE)} | comparison.description
    write_over(out, _DATA, json.dumps(result, indent=2).encode())
    write_over(out, _PAGE, comparison.render().encode(errors="backslashreplace"))
    if own := result["recommended"]:
        choice = f"Ship {own['run']}, step {own['step']}, at strength {own['strength']:g}."
        log.info("%s %s\n  %s", choice, result["reason"], own["command"])
    else:
        log.info("%s", result["reason"])
    log.info("Wrote %s", out / _PAGE)
    return result
