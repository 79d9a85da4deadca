"""Recognising known failures in any trainer's log, from the table in symptoms.yaml."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter

from trainer.diagnosis.machine import Machine, hazards_of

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
_NCCL_BANNER = r"NCCL version:? (2\.\d\d?\.\d)"
_NCCL_PACKAGE = r"NCCL (?:-cu1\d|\.so\.|2=)? [-_=:v]{0,2} (2\.\d\d?\.\d)(?! to 2)"
_MAX_EVIDENCE_LENGTH = 300

# What printing, saving and pasting add to a log. Each pattern is replaced by the string beside it, in this order.
_NOISE = (
    # A log in JSON, or in a Python string, has its control characters written out.
    (re.compile(r"\\{1,4}(?:u001b|x1b)|\^\["), "\x1b"),
    (re.compile(r"\\{1,4}[nr]"), "\n"),
    # Colours, with or without the escape character that pasting drops, and the NULs of UTF-16 appended to UTF-8.
    (re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,40}m|\0"), ""),
    # What torchrun and mpirun put before each line; then srun's label, a Markdown quote and timestamps.
    (re.compile(r"\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std(?:out|err)>:"), " "),
    (re.compile(r"\n(?: {0,4}\d{1,5}:(?= )|>)"), " "),
    (re.compile(r"\n\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}[Z\]]?(?: \[[A-Z]{4,7}\])?"), " "),
    # Tracebacks from rich and IPython show nearby source lines, with the messages of errors that were not raised.
    (re.compile(r"""raise \w{1,40}\(f?(?:"[^"\n]{0,200}"|'[^'\n]{0,200}')"""), " "),
    # GCC and word processors write typographic quotes.
    (re.compile("[\u2018\u2019]"), "'"),
    # Line breaks, and the frames of boxes and progress bars.
    (re.compile(r"[^!-~]{2,}|[^ -~]"), " "),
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


@cache
def symptoms_by_topic() -> dict[str, list[Symptom]]:
    table = yaml.safe_load(Path(__file__).with_name("symptoms.yaml").read_bytes())
    return TypeAdapter(dict[str, list[Symptom]]).validate_python(table)


def all_symptoms() -> list[Symptom]:
    return [symptom for symptoms in symptoms_by_topic().values() for symptom in symptoms]


class LogText:
    """A log that is searched without regard to case or white space, since a terminal may break a line in any word.

    A pattern is a regular expression in which `…` stands for a short gap. It is put in lower case, so `\\S` and its
    like cannot be used. Positions count only the characters that are not white space.
    """

    def __init__(self, log: str) -> None:
        for noise, replacement in _NOISE:
            log = noise.sub(replacement, log)
        self._readable = log
        self._searchable = log.replace(" ", "").lower()

    def search(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> re.Match[str] | None:
        return _compile(pattern).search(self._searchable, start, end)

    def matches(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> Iterator[re.Match[str]]:
        return _compile(pattern).finditer(self._searchable, start, end)

    def end_of_last(self, pattern: str, start: int = 0, end: int = sys.maxsize) -> int:
        """The position after the pattern's last match, or `start` if there is none."""
        return max((match.end() for match in self.matches(pattern, start, end)), default=start)

    def quote(self, match: re.Match[str]) -> str:
        """The matched text as the log has it, with its case and spaces."""
        start = self._readable_index(match.start() + 1) - 1
        return self._readable[start : self._readable_index(match.end())]

    def _readable_index(self, position: int) -> int:
        """The length of the shortest start of the readable text that has `position` characters besides spaces."""
        text = self._readable
        return bisect_left(range(len(text)), position, key=lambda index: index - text.count(" ", 0, index))


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", "").replace("…", ".{0,200}?").lower())


@dataclass(frozen=True)
class Finding:
    """A known failure that a log shows."""

    title: str
    evidence: str
    """The words of the log by which the failure was recognised."""
    cause: str
    remedy: str


class _Candidate(NamedTuple):
    """A failure whose message is in the log. It is reported unless the log also has a more specific one."""

    level: Level
    match: re.Match[str]
    title: str
    cause: str
    remedy: str


def recognise(log: str) -> list[Finding]:
    """The most specific known failures in a log, in the order in which they appear there.

    One failure sets off many messages, so a message is reported only if the log has none of a more specific level.
    """
    text = LogText(log)
    candidates = [*_symptoms_in(text), *_nccl_bugs_in(text)]
    candidates.sort(key=lambda candidate: candidate.match.start())
    most_specific = min((candidate.level for candidate in candidates), key=LEVELS.index, default=None)
    return [
        Finding(title, text.quote(match)[:_MAX_EVIDENCE_LENGTH], cause, remedy)
        for level, match, title, cause, remedy in candidates
        if level == most_specific
    ]


def _symptoms_in(text: LogText) -> Iterator[_Candidate]:
    end_of_training = cache(lambda: text.end_of_last(_TRAINING))  # a slow search, which only a warning needs
    for symptom in all_symptoms():
        level = symptom.level
        match = _earliest(_search_during(text, wording, symptom.during) for wording in symptom.wordings)
        if not match:
            level = "hint"
            printed = [warning for warning in symptom.warnings if text.search(warning)]
            match = _earliest(text.search(warning, end_of_training()) for warning in printed)
        if match:
            yield _Candidate(level, match, symptom.title, symptom.cause, symptom.remedy)


def _nccl_bugs_in(text: LogText) -> Iterator[_Candidate]:
    """The known bugs of the log's NCCL version that fit its failure. They strike only before training."""
    version = text.search(_NCCL_BANNER) or text.search(_NCCL_PACKAGE)
    if not version or text.search(_TRAINING, version.end()):
        return
    for hazard in hazards_of(Machine(versions={"nccl": version[1]})):
        has_its_error = hazard.error and text.search(hazard.error)
        hangs_silently = not hazard.error and not text.search("Error:", version.end())
        if has_its_error or hangs_silently:
            title = "A known bug of this NCCL may be the cause"
            yield _Candidate("operation", version, title, hazard.problem, hazard.remedy)


def _search_during(text: LogText, wording: str, progress_bar: str | None) -> re.Match[str] | None:
    """Find a wording. With `progress_bar`, it counts only while a bar with that label is unfinished."""
    if not progress_bar:
        return text.search(wording)
    start = 0
    for match in text.matches(wording):
        start = text.end_of_last(_END_OF_PREPROCESSING, start, match.start())
        if text.search(rf"(?:{progress_bar})[^%]{{0,80}}%", start, match.start()):
            return match
        start = match.end()
    return None


def _earliest(matches: Iterable[re.Match[str] | None]) -> re.Match[str] | None:
    return min((match for match in matches if match), key=re.Match.start, default=None)
