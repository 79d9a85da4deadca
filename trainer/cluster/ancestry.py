"""What only the processes above this one can tell about how it was started."""

import os
import re
from contextlib import suppress

import psutil


def is_elastic() -> bool:
    """Whether torchrun has `--nnodes=MIN:MAX`, so that the job may rightly be down to one node."""
    return ":" in os.environ.get("PET_NNODES", "") or _ancestor(r"--nnodes[= ]\d+:\d+") is not None


def is_in_batch_script() -> bool:
    """Whether Slurm runs this process as part of a batch script, and not as a task of srun."""
    return _ancestor(r"^slurmstepd: \[\d+\.batch") is not None


def launcher_environment() -> dict[str, str]:
    """The variables with which this rank's launcher was started, before it set its own."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if "LOCAL_RANK" not in (variables := process.environ()):
                return variables
    return {}


def accelerate_wanted_several() -> bool:
    """Whether an `accelerate launch` that started one process is known to have been asked for more."""
    launcher = _ancestor(r"accelerate\S* ?launch ")
    if launcher is None:
        return False
    numbers = re.findall(r"--num[-_](?:processes|machines)[= ](\d+)", " ".join(launcher.cmdline()))
    # A number from its config file leaves one trace: it exports a master address.
    inherited = launcher.environ()
    has_exported = any(os.environ.get(name) != inherited.get(name) for name in ("MASTER_ADDR", "MASTER_PORT"))
    return has_exported or any(int(number) > 1 for number in numbers)


def _ancestor(pattern: str) -> psutil.Process | None:
    """The nearest process above this one whose command line matches."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if re.search(pattern, " ".join(process.cmdline())):
                return process
    return None
