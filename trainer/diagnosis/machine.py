"""A host's library versions, GPUs and NCCL-related settings."""

import os
import platform
import re
import resource
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

_LIBRARIES = ("steadytune", "torch", "accelerate", "deepspeed", "diffusers", "peft", "transformers", "numpy", "pillow")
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
    driver = Path("/sys/module/nvidia/version")
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    prefixes = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
    return Machine(
        versions=versions,
        gpus=gpus,
        driver=driver.read_text().strip() if driver.exists() else None,
        variables={name: value for name, value in sorted(nccl_environment().items()) if name.startswith(prefixes)},
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None,
        lockable_bytes=None if lockable == resource.RLIM_INFINITY else lockable,
        has_rdma=any(Path("/sys/class/infiniband").glob("*")),
    )


def nccl_environment() -> dict[str, str]:
    """The environment as NCCL sees it: over the user's configuration file, which is over the site's."""
    variables: dict[str, str] = {}
    for file in (_SITE_NCCL_FILE, os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf"):
        with suppress(OSError):
            variables.update(re.findall(r"^(\w+)=(.*)$", Path(file).read_text(errors="replace"), re.MULTILINE))
    return variables | os.environ
