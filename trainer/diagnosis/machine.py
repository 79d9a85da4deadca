"""A host's library versions, GPUs and NCCL-related settings."""

import os
import platform
import resource
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

_LIBRARIES = ("steadytune", "torch", "accelerate", "deepspeed", "diffusers", "peft", "transformers", "numpy", "pillow")


class Machine(BaseModel):
    versions: dict[str, str] = {}
    gpus: list[str] = []
    driver: str | None = None
    variables: dict[str, str] = {}
    """The environment variables that affect NCCL and gloo."""
    shared_memory_bytes: int | None = None
    """The free space in /dev/shm."""
    lockable_bytes: int | None = None
    """The limit on locked memory (`ulimit -l`), or None if it is unlimited."""
    has_rdma: bool = False


def describe_machine() -> Machine:
    import torch

    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if gpus and torch.distributed.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    driver = Path("/sys/module/nvidia/version")
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    prefixes = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
    return Machine(
        versions=versions,
        gpus=gpus,
        driver=driver.read_text().strip() if driver.exists() else None,
        variables={name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)},
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None,
        lockable_bytes=None if lockable == resource.RLIM_INFINITY else lockable,
        has_rdma=any(Path("/sys/class/infiniband").glob("*")),
    )
