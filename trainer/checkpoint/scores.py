"""Validation losses, stored beside their checkpoints. They decide which checkpoint is the best."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from trainer.checkpoint.folder import Checkpoints
from trainer.checkpoint.format import FORMAT
from trainer.checkpoint.output import Output
from trainer.digests import digest_values
from trainer.storage.json_lines import Fields, read_lines

VALIDATION_LOG = "validation.jsonl"
_FILE = "validation.json"

Score = dict[str, Any]
"""`step`; `loss`, which is None if it was not finite; and `test`, which is equal for losses that can be compared."""
SCORE_FIELDS: Fields = {"loss": int | float | None, "test": str}


def write_score(checkpoints: Checkpoints, score: Score) -> None:
    content = {"format": FORMAT, "score": score, "checksum": digest_values(score)}
    (checkpoints.at(score["step"]) / _FILE).write(json.dumps(content).encode())


def saved_scores(output: Output) -> list[Score]:
    """The scores of the checkpoints that exist, by step. The log stands in where a checkpoint lacks its file."""
    scores = {line["step"]: line for line in read_lines(output.root / VALIDATION_LOG, SCORE_FIELDS)}
    steps = output.checkpoints.steps()
    for step in steps:
        with suppress(FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
            content = json.loads((output.checkpoints.at(step) / _FILE).read())
            if content["checksum"] == digest_values(content["score"]):
                scores[step] = content["score"]
    return [scores[step] for step in steps if step in scores]


def comparable(scores: Sequence[Score]) -> list[Score]:
    """The latest scores, as far back as their `test` is the same."""
    return list(takewhile(lambda score: score["test"] == scores[-1]["test"], reversed(scores)))[::-1]


def best_of(scores: Sequence[Score]) -> Score | None:
    trained = (score for score in comparable(scores) if score["step"] and score["loss"] is not None)
    return min(trained, key=lambda score: score["loss"], default=None)
