"""The comparison's page, which runs no script, and loads nothing but the pictures beside it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainer.checkpoint.output import METRICS_LOG, Output
from trainer.checkpoint.overrides import READ_BY_EXPORT
from trainer.checkpoint.scores import SCORE_FIELDS, VALIDATION_LOG, comparable
from trainer.commands.compare.grid import Cell
from trainer.commands.compare.recommendation import Recommendation, by_scores, by_validation
from trainer.commands.compare.runs import Row, Run
from trainer.commands.compare.scores import NEAR_COPY, Scores
from trainer.config import Config, flatten, plain_config
from trainer.config.new_file import as_scalar
from trainer.report import charts
from trainer.report.history import METRICS_FIELDS
from trainer.report.page import template, thumbnail
from trainer.sampling.jobs import Job
from trainer.storage import is_url, without_secrets
from trainer.storage.json_files import Line, read_lines


@dataclass
class Comparison:
    runs: Sequence[Run]
    configs: Sequence[Config]
    rows: Sequence[Row]
    jobs: Sequence[Job]
    files: dict[Cell, str] = field(default_factory=dict)
    """Each picture's path from the page."""
    scores: dict[Row, Scores] = field(default_factory=dict)
    training_images: list[str] = field(default_factory=list)
    training_diversity: float | None = None

    @cached_property
    def recommendation(self) -> Recommendation:
        if self.scores:
            return by_scores(self.scores, self.training_diversity)
        tests = {lines[-1]["test"] if lines else None for lines in self._validations}
        return by_validation(self._losses, is_comparable=len(tests) == 1)

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that the page shows of the grid, as JSON."""
        row, reason = self.recommendation
        chosen = row and self._identify(row) | {"command": self._export_command(row)}
        return {"recommended": chosen, "reason": reason, "rows": list(map(self._describe_row, self.rows))}

    def render(self) -> str:
        paths = {path for job in self.jobs for path in (*job.references, job.target) if path}
        return template("commands/compare/page.html.jinja").render(
            **self.description,
            runs=self.runs,
            jobs=self.jobs,
            given={path: thumbnail(self.configs[0].locate(path)) for path in paths},
            charts=self._charts(),
            differences=self._differences(),
            training_images=len(self.training_images),
            training_diversity=self.training_diversity,
            near_copy=NEAR_COPY,
        )

    def _identify(self, row: Row) -> dict[str, Any]:
        return {"run": None if row.run is None else self.runs[row.run].name, "step": row.step, "strength": row.strength}

    def _describe_row(self, row: Row) -> dict[str, Any]:
        scores, images = self.scores.get(row), []
        nearest = iter(scores.nearest if scores else ())
        for job in self.jobs:
            file = self.files.get((row, job))
            cosine, number = next(nearest, (0, 0)) if file else (0, 0)
            copied = self.training_images[number] if cosine >= NEAR_COPY else None
            images.append({"file": file, "prompt": job.prompt, "seed": job.seed, "near_copy_of": copied})
        return self._identify(row) | {
            "likeness": scores and scores.likeness,
            "diversity": scores and scores.diversity,
            "validation_loss": self._losses.get(row),
            "images": images,
        }

    def _export_command(self, row: Row) -> str:
        assert row.run is not None
        path = without_secrets(self.runs[row.run].path).rstrip("/").removeprefix("file://")
        config, settings = self.configs[row.run], self.runs[row.run].settings
        moved = {
            key: own
            for key, own in flatten(plain_config(config)).items()
            if key.startswith("model.") and key.startswith(READ_BY_EXPORT) and own != settings.get(key)
        }
        words = ["steadytune", "export", "--config", "YOUR_CONFIG" if is_url(path) else f"{path}/config.yaml"]
        for key, value in {"output_dir": path, **moved}.items():
            words += ["--set", f"{key}={as_scalar(str(value))}"]
        return shlex.join(
            [*words, "--checkpoint", str(row.step), *["--strength", f"{row.strength:g}"] * (row.strength != 1)]
        )

    @cached_property
    def _validations(self) -> list[list[Line]]:
        return [comparable(read_lines(Output.of(own).root / VALIDATION_LOG, SCORE_FIELDS)) for own in self.configs]

    @cached_property
    def _losses(self) -> dict[Row, float]:
        scores = ((number, line) for number, lines in enumerate(self._validations) for line in lines if line["loss"])
        losses = {Row(n, line["step"], 1) if line["step"] else Row(None): line["loss"] for n, line in scores}
        return {row: loss for row, loss in losses.items() if row in self.rows}

    def _charts(self) -> list[charts.Chart]:
        metrics = [read_lines(Output.of(own).root / METRICS_LOG, METRICS_FIELDS) for own in self.configs]
        strength = max((row.strength for row in self.rows if row.run is not None), key=lambda own: -abs(own - 1))
        scored = [
            [
                {"step": row.step, **own._asdict()}
                for row, own in self.scores.items()
                if row.run is None or (row.run, row.strength) == (number, strength)
            ]
            for number in range(len(self.runs))
        ]
        logs = {
            f"Likeness, at strength {strength:g}": (scored, "likeness"),
            f"Diversity, at strength {strength:g}": (scored, "diversity"),
            "Validation loss": (self._validations, "loss"),
            "Loss": (metrics, "loss"),
            "Learning rate": (metrics, "lr"),
        }
        steps = max(max(run.settings["train.steps"], *run.steps) for run in self.runs)
        series = {
            title: {run.name: charts.series_of(own, key) for run, own in zip(self.runs, lines, strict=True)}
            for title, (lines, key) in logs.items()
        }
        drawn = [charts.chart_of(title, own, steps, smooth=title == "Loss") for title, own in series.items()]
        return list(filter(None, drawn))

    def _differences(self) -> dict[str, list[str]]:
        settings = [run.settings for run in self.runs]
        keys = dict.fromkeys(key for own in settings for key in own if key != "output_dir")
        shown = {key: ["unset" if own.get(key) is None else str(own[key]) for own in settings] for key in keys}
        shown["the data set's content"] = [run.marker.provenance.dataset[:8] for run in self.runs]
        return {key: values for key, values in shown.items() if len(set(values)) > 1}
