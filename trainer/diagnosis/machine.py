"""A host's library versions, GPUs and NCCL settings, and the hazards among them, which hazards.yaml lists."""

import os
import platform
import re
import resource
import shutil
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

_LIBRARIES = ("steadytune", "torch", "accelerate", "deepspeed", "diffusers", "peft", "transformers", "numpy", "pillow")
_VARIABLE_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
_SITE_NCCL_FILE = "/etc/nccl.conf"


class Machine(BaseModel):
    versions: dict[str, str] = {}
    gpus: list[str] = []
    driver: str | None = None
    variables: dict[str, str] = {}
    """The variables that affect NCCL and gloo, from the environment and from NCCL's files."""
    shared_memory_bytes: int | None = None
    """The free space in /dev/shm."""
    lockable_bytes: int | None = None
    """The limit on locked memory (`ulimit -l`), or None if it is unlimited."""
    has_rdma: bool = False


def describe_machine() -> Machine:
    from trainer.base import devices  # imports torch, which reading a log does not need

    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)

    gpus: list[str] = []
    with suppress(RuntimeError):  # CUDA cannot start, which `why_unusable` explains
        gpus = [devices.name_of(devices.accelerator(index)) for index in range(devices.accelerator_count())]
    if gpus and (nccl := devices.nccl_version()):
        versions["nccl"] = nccl

    driver_file = Path("/sys/module/nvidia/version")
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    environment = sorted(nccl_environment().items())
    return Machine(
        versions=versions,
        gpus=gpus,
        driver=driver_file.read_text().strip() if driver_file.exists() else None,
        variables={name: value for name, value in environment if name.startswith(_VARIABLE_PREFIXES)},
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None,
        lockable_bytes=None if lockable == resource.RLIM_INFINITY else lockable,
        has_rdma=any(Path("/sys/class/infiniband").glob("*")),
    )


def nccl_environment() -> dict[str, str]:
    """The variables as NCCL sees them: the environment overrides the user's nccl.conf, which overrides the site's."""
    user_file = os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf"
    variables: dict[str, str] = {}
    for file in (_SITE_NCCL_FILE, user_file):
        with suppress(OSError):
            text = Path(file).read_text(errors="replace")
            variables.update(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))
    return variables | os.environ


class HazardCondition(BaseModel):
    """The machines that a hazard applies to: those that meet every field that is set."""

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
        nccl = machine.versions.get("nccl")
        if self.nccl_from and (not nccl or _is_older(nccl, self.nccl_from)):
            return False
        if self.nccl_before and not _is_older(nccl, self.nccl_before):
            return False
        if self.driver_before and not _is_older(machine.driver, self.driver_before):
            return False
        if self.gpu and not any(re.search(self.gpu, name) for name in machine.gpus):
            return False
        if len(machine.gpus) < self.gpus_from:
            return False
        if self.has_variable and self.has_variable not in machine.variables:
            return False
        if self.lacks_variable in machine.variables:
            return False
        if self.shared_memory_gb_under:
            free = machine.shared_memory_bytes
            if free is None or free >= self.shared_memory_gb_under * 1e9:
                return False
        if self.rdma_with_memlock_limit:
            return machine.has_rdma and machine.lockable_bytes is not None
        return True


class Hazard(BaseModel):
    """A version or a setting that is known to fail."""

    model_config = ConfigDict(extra="forbid")

    when: HazardCondition
    error: str | None = None
    """For a bug of NCCL, a pattern for the error that it ends in. None means that the job hangs with no error."""
    problem: str
    remedy: str
    source: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


@cache
def all_hazards() -> list[Hazard]:
    rows = yaml.safe_load(Path(__file__).with_name("hazards.yaml").read_bytes())
    return [Hazard.model_validate(row) for row in rows]


def hazards_of(machine: Machine) -> list[Hazard]:
    return [hazard for hazard in all_hazards() if hazard.when.holds(machine)]


def _is_older(version: str | None, than: str) -> bool:
    """Compare two versions by their numbers, so that 2.9 is older than 2.10. An unknown version is not older."""
    return _numbers(version) < _numbers(than) if version else False


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]
