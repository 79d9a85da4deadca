"""Versions and settings that are known to fail, from hazards.yaml."""

import re
from functools import cache
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

from trainer.diagnosis.machine import Machine


class Condition(BaseModel):
    """A condition on a machine. It holds if all the fields that are set do."""

    model_config = ConfigDict(extra="forbid")

    nccl_from: str | None = None
    nccl_before: str | None = None
    driver_before: str | None = None
    gpu: str | None = None
    """A regular expression for a GPU's name."""
    gpus_from: int = 0
    has_variable: str | None = None
    lacks_variable: str | None = None
    shared_memory_gb_under: float | None = None
    rdma_with_memlock_limit: bool = False

    def holds(self, machine: Machine) -> bool:
        nccl, driver, shared = machine.versions.get("nccl"), machine.driver, machine.shared_memory_bytes
        return all(
            (
                not self.nccl_from or (nccl and _numbers(nccl) >= _numbers(self.nccl_from)),
                not self.nccl_before or (nccl and _numbers(nccl) < _numbers(self.nccl_before)),
                not self.driver_before or (driver and _numbers(driver) < _numbers(self.driver_before)),
                not self.gpu or any(re.search(self.gpu, name) for name in machine.gpus),
                len(machine.gpus) >= self.gpus_from,
                not self.has_variable or self.has_variable in machine.variables,
                self.lacks_variable not in machine.variables,
                not self.shared_memory_gb_under or (shared is not None and shared < self.shared_memory_gb_under * 1e9),
                not self.rdma_with_memlock_limit or (machine.has_rdma and machine.lockable_bytes is not None),
            )
        )


class Hazard(BaseModel):
    model_config = ConfigDict(extra="forbid")

    when: Condition
    error: str | None = None
    """A pattern for the error that an NCCL bug ends in. A log of one without it must show no error at all."""
    problem: str
    remedy: str
    source: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


@cache
def all_hazards() -> list[Hazard]:
    return list(map(Hazard.model_validate, yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())))


def hazards_of(machine: Machine) -> list[Hazard]:
    return [hazard for hazard in all_hazards() if hazard.when.holds(machine)]


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))
