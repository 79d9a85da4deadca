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
    """What a user would search the troubleshooting page for."""
    patterns: list[str]
    """All must occur."""
    is_consequence: bool = False
    """It follows from many causes, so it is mentioned only when none is found."""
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
    """The likeliest first. Line breaks play no part, since pasting loses some and adds others."""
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
            Finding("This NCCL has a known fault, which may be it", version[0], h.problem, h.remedy) for h in hazards
        ]
        return causes + consequences[:1]
    return causes or consequences[:1]
