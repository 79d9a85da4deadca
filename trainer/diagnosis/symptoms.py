"""Recognising known failures in any trainer's log, from symptoms.yaml."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

from trainer.diagnosis.hazards import hazards_of
from trainer.diagnosis.machine import Machine

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Symptom(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str
    shows: str
    """The log text that a user would search the troubleshooting page for."""
    patterns: list[str]
    """Regular expressions that must all match the log."""
    is_consequence: bool = False
    """Whether the symptom has many possible causes. It is then reported only if no cause is found."""
    cause: str
    remedy: str


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    cause: str
    remedy: str


@cache
def all_symptoms() -> list[Symptom]:
    return list(map(Symptom.model_validate, yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())))


def recognise(log: str) -> list[Finding]:
    """The known failures in a log, likeliest first. Line breaks are ignored, since pasting loses and adds some."""
    text = " ".join(_COLOURS.sub("", log).replace("\\n", " ").split())
    causes: list[Finding] = []
    consequences: list[Finding] = []
    for symptom in all_symptoms():
        if (first := re.search(symptom.patterns[0], text)) and all(re.search(p, text) for p in symptom.patterns[1:]):
            finding = Finding(symptom.title, first[0][:300], symptom.cause, symptom.remedy)
            (consequences if symptom.is_consequence else causes).append(finding)
    if not causes and (version := re.search(r"NCCL version:? (\d+\.\d+\.\d+)", text)):
        hazards = hazards_of(Machine(versions={"nccl": version[1]}))
        causes = [
            Finding("A known bug of this NCCL may be the cause", version[0], h.problem, h.remedy) for h in hazards
        ]
        return causes + consequences[:1]
    return causes or consequences[:1]
