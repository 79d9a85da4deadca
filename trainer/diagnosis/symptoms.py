"""Recognising known failures in any trainer's log, from symptoms.yaml."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter

from trainer.diagnosis.hazards import hazards_of
from trainer.diagnosis.log_text import LogText
from trainer.diagnosis.machine import Machine

Level = Literal[
    "cause",  # names what to mend: the driver is too old
    "error",  # has a few possible causes: no space is left on some device
    "operation",  # says what failed, and not why: an extension's build
    "consequence",  # follows from a failure elsewhere: a peer closed its connection
    "hint",  # fits almost any failure, or none: NCCL's error code, a warning
]
LEVELS: tuple[Level, ...] = get_args(Level)
"""How much a message tells, from the most specific to the most general."""

_TRAINING = r"""loss['"]?[=:]?\d|(step|epoch|iter|iteration)s?[=:\[]?\d|Destroy COMPLETE|Avg bus bandwidth"""
_END_OF_PREPROCESSING = r"100%|loss|steps:|epoch"
# The library's own banner comes first: a list of packages may name an NCCL that was never loaded.
_NCCL_VERSIONS = (
    r"NCCL version:? (2\.\d\d?\.\d)",
    r"NCCL (?:-cu1\d|\.so\.|2=)? [-_=:v]{0,2} (2\.\d\d?\.\d)(?! to 2)",
)


class Symptom(BaseModel):
    """A known failure. Its patterns are regular expressions, as `LogText` reads them."""

    model_config = ConfigDict(extra="forbid")

    title: str
    level: Level
    shows: str
    """The log text that a user would search the troubleshooting page for."""
    wordings: list[str]
    """The message, as each library and version puts it."""
    warnings: list[str] = []
    """Wordings that healthy runs print too. They are hints, and only if no training follows them."""
    during: str | None = None
    """The label of a progress bar that must be unfinished when the message comes."""
    cause: str
    remedy: str


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    cause: str
    remedy: str


class _Candidate(NamedTuple):
    level: Level
    match: re.Match[str]
    title: str
    cause: str
    remedy: str


@cache
def symptoms_by_topic() -> dict[str, list[Symptom]]:
    table = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return TypeAdapter(dict[str, list[Symptom]]).validate_python(table)


def all_symptoms() -> list[Symptom]:
    return [symptom for symptoms in symptoms_by_topic().values() for symptom in symptoms]


def recognise(log: str) -> list[Finding]:
    """The most specific known failures in a log, in the order in which they appear there.

    One failure sets off many messages, so a message is reported only if the log has none of a more specific level.
    """
    text = LogText(log)
    candidates = [*_symptoms_in(text), *_hazards_in(text)]
    best = min((candidate.level for candidate in candidates), key=LEVELS.index, default=None)
    return [
        Finding(title, text.quote(match)[:300], cause, remedy)
        for level, match, title, cause, remedy in sorted(candidates, key=lambda candidate: candidate.match.start())
        if level == best
    ]


def _symptoms_in(text: LogText) -> Iterator[_Candidate]:
    end_of_training = cache(lambda: text.end_of_last(_TRAINING))
    for symptom in all_symptoms():
        about = symptom.title, symptom.cause, symptom.remedy
        if match := _earliest(_search(text, wording, symptom.during) for wording in symptom.wordings):
            yield _Candidate(symptom.level, match, *about)
        elif match := _earliest(text.search(w) and text.search(w, end_of_training()) for w in symptom.warnings):
            yield _Candidate("hint", match, *about)


def _hazards_in(text: LogText) -> Iterator[_Candidate]:
    """The known bugs of the log's NCCL that fit it. They all strike at start, so training rules them out."""
    version = next(filter(None, map(text.search, _NCCL_VERSIONS)), None)
    if not version or text.search(_TRAINING, version.end()):
        return
    for hazard in hazards_of(Machine(versions={"nccl": version[1]})):
        if text.search(hazard.error) if hazard.error else not text.search("Error:", version.end()):
            title = "A known bug of this NCCL may be the cause"
            yield _Candidate("operation", version, title, hazard.problem, hazard.remedy)


def _search(text: LogText, wording: str, during: str | None) -> re.Match[str] | None:
    start = 0
    for match in text.matches(wording):
        if not during:
            return match
        start = text.end_of_last(_END_OF_PREPROCESSING, start, match.start())
        if text.search(rf"(?:{during})[^%]{{0,80}}%", start, match.start()):
            return match
        start = match.end()
    return None


def _earliest(matches: Iterable[re.Match[str] | None]) -> re.Match[str] | None:
    return min(filter(None, matches), key=re.Match.start, default=None)
