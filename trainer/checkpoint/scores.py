"""Validation losses, stored beside their checkpoints. They decide which checkpoint is the best."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from trainer.base.digests import digest_values
from trainer.checkpoint.folder import Checkpoints
from trainer.checkpoint.format import FORMAT
from trainer.checkpoint.output import Output
from trainer.storage.json_files import Fields, read_lines

VALIDATION_LOG = "validation.jsonl"
_FILE = "validation.json"

Score = dict[str, Any]
"""`step`; `loss`, which is None if it was not finite; and `test`, which is equal for losses that can be compared."""
SCORE_FIELDS: Fields = {"loss": int | float | None, "test": str}


def write_score(checkpoints: Checkpoints, score: Score, earlier: Sequence[Score] = ()) -> None:
    """Step 0 has no checkpoint, so its score, if it is among the `earlier` ones, is stored with each other."""
    content: dict[str, object] = {"format": FORMAT, **_sealed(score)}
    if earlier and earlier[0]["step"] == 0:
        content["untrained"] = _sealed(earlier[0])
    (checkpoints.at(score["step"]) / _FILE).write(json.dumps(content).encode())


def saved_scores(output: Output) -> list[Score]:
    """The scores of step 0 and of the checkpoints that exist. The log stands in where a checkpoint lacks its file."""
    scores = {line["step"]: line for line in read_lines(output.root / VALIDATION_LOG, SCORE_FIELDS)}
    steps = output.checkpoints.steps()
    for step in steps:
        with suppress(AttributeError, FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
            content = json.loads((output.checkpoints.at(step) / _FILE).read())
            for own in (content, content.get("untrained")):
                if own and own["checksum"] == digest_values(own["score"]):
                    scores[step if own is content else 0] = own["score"]
    return [scores[step] for step in (0, *steps) if steps and step in scores]


def _sealed(score: Score) -> dict[str, object]:
    return {"score": score, "checksum": digest_values(score)}


def comparable(scores: Sequence[Score]) -> list[Score]:
    """The latest scores, as far back as their `test` is the same."""
    return list(takewhile(lambda score: score["test"] == scores[-1]["test"], reversed(scores)))[::-1]


def best_of(scores: Sequence[Score]) -> Score | None:
    """The lowest loss, which may be step 0's."""
    finite = (score for score in comparable(scores) if score["loss"] is not None)
    return min(finite, key=lambda score: score["loss"], default=None)
