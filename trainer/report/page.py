"""report.html: the run on one page, which runs no script, and loads nothing but the clips beside it."""

import base64
import io
import json
import time
from collections import Counter
from datetime import timedelta
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from trainer.base.errors import SteadyTuneError
from trainer.cache.reader import CacheReader
from trainer.checkpoint.scores import best_of, comparable
from trainer.config import Config, dump_config
from trainer.data.buckets import Buckets
from trainer.data.clips import VIDEO_EXTENSIONS
from trainer.data.clips.videos import pictures
from trainer.data.images import measure, render
from trainer.data.sources.base import extension
from trainer.export.metadata import title_of
from trainer.families.inputs import frames_of, reference_sizes
from trainer.report import charts
from trainer.report.hardest import Hardest
from trainer.report.history import History
from trainer.status import Status
from trainer.storage import LocalLocation, Location
from trainer.storage.json_files import Line

_STEPS_SHOWN, _IMAGES_SHOWN, _HARDEST_SHOWN, _ROWS_SHOWN = 12, 24, 12, 200
_SERIES_SHOWN, _THUMBNAIL_SIDE = 12, 256
_SMOOTHED = ("Loss", "Loss by source", "Gradient norm")
REFRESH_SECONDS = 30


class Run(NamedTuple):
    """The facts about this start of the run that are not in its config."""

    root: Location
    family: str
    start: int
    steps: int
    ranks: int
    held_out: list[int]
    opens_sources: bool


class _Row(NamedTuple):
    """What the samples in one row of the gallery share."""

    prompt: str
    seed: int
    references: tuple[str, ...]
    target: str | None


class Page:
    def __init__(self, config: Config, run: Run, reader: CacheReader, history: History, hardest: Hardest) -> None:
        self._config, self._run, self._reader, self._history, self._hardest = config, run, reader, history, hardest
        self._thumbnail = lru_cache(2 * (_STEPS_SHOWN * _IMAGES_SHOWN + _HARDEST_SHOWN))(thumbnail)
        self._picture_at = cache(self._read_picture)

    def render(self, status: Status, seconds: dict[str, float]) -> str:
        history, steps = self._history, self._run.steps
        metrics, validations = list(history.metrics.lines), list(history.validations.lines)
        curves = {
            "Loss": {"": charts.series_of(metrics, "loss")},
            "Loss by source": _nested_series(metrics, "loss_by_source"),
            "Validation loss": {"": charts.series_of(comparable(validations), "loss")},
            f"{self._constants['noun']} per second": {"": charts.series_of(metrics, "images_per_second")},
            "Gradient norm": {"": charts.series_of(metrics, "grad_norm")},
            "Learning rate": {"": charts.series_of(metrics, "lr")},
            **{name: {"": own} for name, own in _nested_series(list(history.callbacks.lines), "values").items()},
        }
        drawn = [charts.chart_of(title, series, steps, smooth=title in _SMOOTHED) for title, series in curves.items()]
        return template("report/page.html.jinja").render(
            **self._constants,
            status=status,
            latest=metrics[-1] if metrics else None,
            best=best_of(validations),
            charts=list(filter(None, drawn)),
            gallery=self._gallery(list(history.samples.lines)),
            seconds=[item for item in Counter(seconds).most_common() if item[1] > sum(seconds.values()) / 500],
            hardest=[
                self._describe(n) | {"ratio": r, "seen": seen} for n, r, seen in self._hardest.worst(_HARDEST_SHOWN)
            ],
        )

    @cached_property
    def _constants(self) -> dict[str, Any]:
        shapes = [([own["image"], *reference_sizes(own)], frames_of(own)) for own in self._reader.bucket_sizes]
        counts = np.bincount(self._reader.buckets)
        skipped = self._reader.manifest.table("skipped")
        held_out = self._texts["source"].take(np.array(self._run.held_out, int)).unique()
        incidents = (self._run.root / "incidents" / file.path for file in (self._run.root / "incidents").files())
        events = [*self._history.starts.lines, *filter(None, map(_read_incident, incidents))]
        return {
            "title": title_of(self._config),
            "noun": "Clips" if self._config.data.frames else "Images",
            "run": self._run,
            "config": self._config,
            "config_text": dump_config(self._config),
            "samples": int(counts.sum()),
            "buckets": sorted(zip(counts.tolist(), shapes, strict=True), reverse=True),
            "held_out": held_out[:_ROWS_SHOWN].to_pylist(),
            "skipped": skipped[:_ROWS_SHOWN].to_pylist(),
            "skipped_count": len(skipped),
            "events": sorted(events, key=lambda event: event["time"])[-_ROWS_SHOWN:],
        }

    @cached_property
    def _texts(self) -> Any:
        return self._reader.manifest.table("texts")

    def _describe(self, sample: int) -> dict[str, Any]:
        (text,) = self._texts.slice(sample, 1).to_pylist()
        # Images inside shards or in a store would cost too much to fetch.
        picture = self._thumbnail(LocalLocation(Path(text["source"]))) if self._run.opens_sources else None
        return {"source": text["source"], "caption": text["captions"][0], "picture": picture}

    def _gallery(self, rounds: list[Line]) -> dict[str, Any]:
        shown = [rounds[round(i)] for i in np.linspace(0, len(rounds) - 1, min(len(rounds), _STEPS_SHOWN))]
        rows: dict[_Row, dict[int, tuple[str, str | None]]] = {}
        for line in reversed(shown):
            for image in (image for image in line["images"] if image.keys() >= {"file", "prompt", "seed"}):
                key = _Row(image["prompt"], image["seed"], tuple(image.get("references", ())), image.get("target"))
                if key in rows or len(rows) < _IMAGES_SHOWN:
                    path = f"samples/step-{line['step']}/{image['file']}"
                    rows.setdefault(key, {})[line["step"]] = path, self._thumbnail(self._run.root / path)
        is_whole = len(shown) == len(rounds) and all(len(line["images"]) <= _IMAGES_SHOWN for line in shown)
        paths = {path for row in rows for path in (*row.references, row.target) if path}
        return {
            "steps": [line["step"] for line in shown],
            "rows": rows,
            "is_whole": is_whole,
            "has_references": any(row.references for row in rows),
            "has_targets": any(row.target for row in rows),
            "pictures": {path: self._picture_at(path) for path in paths},
        }

    def _read_picture(self, path: str) -> str | None:
        return thumbnail(self._config.locate(path))


def _nested_series(lines: list[Line], key: str) -> dict[str, charts.Series]:
    """A series for each name in the lines' mappings under that key."""
    series: dict[str, list[tuple[int, float]]] = {}
    for line in (line for line in lines if isinstance(line.get(key), dict)):
        for name, value in line[key].items():
            if isinstance(value, int | float):
                series.setdefault(name, []).append((line["step"], value))
    return dict(sorted(series.items())[:_SERIES_SHOWN])


def thumbnail(file: Location) -> str | None:
    try:
        if extension(str(file)) in VIDEO_EXTENSIONS:
            with file.open() as stream:
                (image := next(pictures(stream))).thumbnail((2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
        else:
            facts = measure(data := file.read())
            side = min(_THUMBNAIL_SIDE, max(int((facts.height * facts.width) ** 0.5), 8))
            image = render(data, Buckets(side, 1, 4).fit(facts.height, facts.width), "white")
    except (OSError, SteadyTuneError, ValueError):
        return None
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _read_incident(file: Location) -> Line | None:
    try:
        content = json.loads(file.read())
        return {"time": float(content["time"]), "cause": content["cause"], "remedy": content["remedy"]}
    except (KeyError, RecursionError, TypeError, ValueError):
        return None


@cache
def template(path: str) -> jinja2.Template:
    """A page's template, by its path in the package. It escapes all that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"WIDTH": charts.WIDTH, "HEIGHT": charts.HEIGHT, "REFRESH_SECONDS": REFRESH_SECONDS}
    environment.filters |= {
        "number": "{:,}".format,
        "moment": lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
        "duration": lambda seconds: f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds))),
    }
    return environment.get_template(path)
