"""The comparison's page, which runs no script, and loads nothing but the pictures beside it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from trainer.checkpoint.output import METRICS_LOG, VALIDATION_LOG, Output
from trainer.checkpoint.retention import SCORE_FIELDS, comparable
from trainer.commands.compare.grid import BASE_ROW, Cell, ComparedRun, GridRow
from trainer.commands.compare.scores import (
    NEAR_COPY,
    Recommendation,
    RowScores,
    recommend_by_scores,
    recommend_by_validation,
)
from trainer.config import Config, flatten, plain_config
from trainer.config.writing import as_scalar
from trainer.export.overrides import READ_BY_EXPORT
from trainer.report import charts
from trainer.report.history import METRICS_FIELDS
from trainer.report.page import template, thumbnail
from trainer.sampling.jobs import SampleJob
from trainer.storage import is_url, without_secrets
from trainer.storage.json_files import Line, read_lines


@dataclass
class Comparison:
    """The grid, with the pictures and scores that are added to it, and its description as JSON and as HTML."""

    runs: Sequence[ComparedRun]
    configs: Sequence[Config]
    """The config of each run."""
    rows: Sequence[GridRow]
    jobs: Sequence[SampleJob]
    """The prompt and seed of each column."""
    files: dict[Cell, str] = field(default_factory=dict)
    """Each picture's path from the page. A picture that was not finite has none."""
    scores: dict[GridRow, RowScores] = field(default_factory=dict)
    training_images: list[str] = field(default_factory=list)
    training_diversity: float | None = None

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that the page shows of the grid, as JSON."""
        row, reason = self._recommend()
        recommended = None
        if row:
            recommended = self._identify(row) | {"command": self._export_command(row)}
        return {"recommended": recommended, "reason": reason, "rows": [self._describe_row(row) for row in self.rows]}

    def render(self) -> str:
        given_images: set[str] = set()
        for job in self.jobs:
            given_images.update(path for path in (*job.references, job.target) if path)
        return template("commands/compare/page.html.jinja").render(
            **self.description,
            runs=self.runs,
            jobs=self.jobs,
            given={path: thumbnail(self.configs[0].locate(path)) for path in given_images},
            charts=self._charts(),
            differences=self._differences(),
            training_images=len(self.training_images),
            training_diversity=self.training_diversity,
            near_copy=NEAR_COPY,
        )

    def _recommend(self) -> Recommendation:
        if self.scores:
            return recommend_by_scores(self.scores, self.training_diversity)
        tests = {lines[-1]["test"] if lines else None for lines in self._validation_logs}
        return recommend_by_validation(self._validation_losses, is_comparable=len(tests) == 1)

    def _identify(self, row: GridRow) -> dict[str, Any]:
        name = None if row.run is None else self.runs[row.run].name
        return {"run": name, "step": row.step, "strength": row.strength}

    def _describe_row(self, row: GridRow) -> dict[str, Any]:
        scores = self.scores.get(row)
        nearest = iter(scores.nearest if scores else ())  # which has an entry only for each picture with a file
        images = []
        for job in self.jobs:
            file = self.files.get((row, job))
            near_copy_of = None
            if file and scores:
                cosine, number = next(nearest)
                if cosine >= NEAR_COPY:
                    near_copy_of = self.training_images[number]
            images.append({"file": file, "prompt": job.prompt, "seed": job.seed, "near_copy_of": near_copy_of})
        return self._identify(row) | {
            "likeness": scores.likeness if scores else None,
            "diversity": scores.diversity if scores else None,
            "validation_loss": self._validation_losses.get(row),
            "images": images,
        }

    def _export_command(self, row: GridRow) -> str:
        """The command that exports a row. It repeats any model path that `compare` was given with --set."""
        assert row.run is not None
        run = self.runs[row.run]
        path = without_secrets(run.path).rstrip("/").removeprefix("file://")
        trained_with = run.settings
        overrides = {"output_dir": path}
        for key, value in flatten(plain_config(self.configs[row.run])).items():
            if key.startswith("model.") and key.startswith(READ_BY_EXPORT) and value != trained_with.get(key):
                overrides[key] = str(value)

        words = ["steadytune", "export", "--config", "YOUR_CONFIG" if is_url(path) else f"{path}/config.yaml"]
        for key, value in overrides.items():
            words += ["--set", f"{key}={as_scalar(value)}"]
        words += ["--checkpoint", str(row.step)]
        if row.strength != 1:
            words += ["--strength", f"{row.strength:g}"]
        return shlex.join(words)

    @cached_property
    def _validation_logs(self) -> list[list[Line]]:
        files = [Output.of(config).root / VALIDATION_LOG for config in self.configs]
        return [comparable(read_lines(file, SCORE_FIELDS)) for file in files]

    @cached_property
    def _validation_losses(self) -> dict[GridRow, float]:
        """The loss of each row that has one. Validation runs at strength 1, and step 0 is the base model."""
        losses = {}
        for run_number, lines in enumerate(self._validation_logs):
            for line in lines:
                row = GridRow(run_number, line["step"], 1) if line["step"] else BASE_ROW
                if line["loss"] and row in self.rows:
                    losses[row] = line["loss"]
        return losses

    def _charts(self) -> list[charts.Chart]:
        metrics_logs = [read_lines(Output.of(config).root / METRICS_LOG, METRICS_FIELDS) for config in self.configs]
        strengths = [row.strength for row in self.rows if row.run is not None]
        strength = min(strengths, key=lambda strength: abs(strength - 1))
        score_logs = [self._score_log(run_number, strength) for run_number in range(len(self.runs))]
        last_step = max(max(run.settings["train.steps"], *run.steps) for run in self.runs)

        drawn = []
        for title, logs, key in (
            (f"Likeness, at strength {strength:g}", score_logs, "likeness"),
            (f"Diversity, at strength {strength:g}", score_logs, "diversity"),
            ("Validation loss", self._validation_logs, "loss"),
            ("Loss", metrics_logs, "loss"),
            ("Learning rate", metrics_logs, "lr"),
        ):
            series = {run.name: charts.series_of(lines, key) for run, lines in zip(self.runs, logs, strict=True)}
            if chart := charts.chart_of(title, series, last_step, smooth=title == "Loss"):
                drawn.append(chart)
        return drawn

    def _score_log(self, run_number: int, strength: float) -> list[Line]:
        """A run's scores at one strength, in the form of a log that begins with the base model at step 0."""
        return [
            {"step": row.step, **scores._asdict()}
            for row, scores in self.scores.items()
            if row == BASE_ROW or (row.run, row.strength) == (run_number, strength)
        ]

    def _differences(self) -> dict[str, list[str]]:
        """The settings in which the runs differ, each with its value in every run."""
        all_settings = [run.settings for run in self.runs]
        keys = dict.fromkeys(chain.from_iterable(all_settings))
        keys.pop("output_dir", None)
        shown = {}
        for key in keys:
            values = [settings.get(key) for settings in all_settings]
            shown[key] = ["unset" if value is None else str(value) for value in values]
        shown["the data set's content"] = [run.marker.provenance.dataset[:8] for run in self.runs]
        return {key: values for key, values in shown.items() if len(set(values)) > 1}
