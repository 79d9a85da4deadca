"""Why torch cannot use a host's NVIDIA GPUs, and the install command that fits them."""

import os
import re
import shutil
import subprocess
import warnings
from typing import NamedTuple

import torch

from trainer.base import devices
from trainer.diagnosis.symptoms import recognise

_SMI_SECONDS = 20
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
# The builds that every supported torch is published in, with the compute capabilities that they have kernels for.
_BUILDS = {"13.0": range(75, 130), "12.6": range(50, 100)}


class Card(NamedTuple):
    name: str
    capability: int
    """The compute capability, such as 86 for 8.6."""
    driver: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10:.1f}) with driver {self.driver}"

    def driver_runs(self, cuda: str) -> bool:
        return _major(self.driver) >= _FIRST_DRIVER.get(_major(cuda), 0)

    def runs(self, architecture: str) -> bool:
        """Whether it runs kernels for `sm_80`, which serve one generation, or `compute_80`, which serve all later."""
        built = int(re.sub(r"\D", "", architecture))
        return built <= self.capability and (architecture.startswith("compute") or built // 10 == self.capability // 10)


def gpu_problems() -> list[str]:
    """Start each of the host's GPUs, and return each different problem."""
    found = [why_unusable(devices.accelerator(index)) for index in range(devices.accelerator_count())]
    return list(dict.fromkeys(filter(None, found or [why_none_is_seen()])))


def why_unusable(device: torch.device) -> str | None:
    """Start an accelerator. If that fails, return the cause and the remedy."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own, of the same problems, on every rank
            devices.start(device)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return _mismatch(_query()[0]) or _explained(str(error))
    return None


def why_none_is_seen() -> str | None:
    """The cause and the remedy, if torch counts no GPU on a host that does not hide them.

    A host without `nvidia-smi` has none. One whose `nvidia-smi` fails or hangs has a broken driver.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    cards, output = _query()
    if cards:
        hidden = f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}"
        return _mismatch(cards) or f"{_build()} finds none, though `nvidia-smi` lists {cards[0]}. {hidden}."
    return _explained(output) if output.strip() else None


def _query() -> tuple[list[Card], str]:
    """The cards that `nvidia-smi` lists, and all that it printed. Unlike torch, it works without CUDA."""
    if not (program := shutil.which("nvidia-smi")):
        return [], ""
    command = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi gave no answer: {type(error).__name__}"
    rows = re.findall(r"^(.+), (\d+)\.(\d), ([\d.]+)$", done.stdout, re.MULTILINE)
    return [Card(name, int(major + minor), driver) for name, major, minor, driver in rows], done.stdout + done.stderr


def _mismatch(cards: list[Card]) -> str | None:
    """What does not fit between this torch and the cards or their driver."""
    cuda = torch.version.cuda
    for card in cards:
        if not cuda:
            problem = "has no CUDA"
        elif not card.driver_runs(cuda):
            problem = f"needs driver {_FIRST_DRIVER[_major(cuda)]} or later"
        elif (built := devices.cuda_architectures()) and not any(map(card.runs, built)):
            problem = f"has kernels only for {' '.join(built)}"
        else:
            continue
        return f"{_build()} {problem}, and the host has {card}. {_remedy(cards)}"
    return None


def _remedy(cards: list[Card]) -> str:
    builds = [cuda for cuda, covered in _BUILDS.items() if all(card.capability in covered for card in cards)]
    if not builds:
        return "No build of this torch covers these cards. Hide those that it lacks with CUDA_VISIBLE_DEVICES."
    if cuda := next(filter(cards[0].driver_runs, builds), None):
        return f"Install the build for CUDA {cuda}: {_install_command(cuda)}"
    cuda = builds[0]
    upgrade = f"Upgrade the driver to {_FIRST_DRIVER[_major(cuda)]} or later"
    return f"{upgrade}." if cuda == torch.version.cuda else f"{upgrade}, and then: {_install_command(cuda)}"


def _install_command(cuda: str) -> str:
    # uv knows where each build is published. Without the build in the version, the installed torch would satisfy it.
    version, build = torch.__version__.partition("+")[0], f"cu{cuda.replace('.', '')}"
    return f"pip install uv && python -m uv pip install torch=={version}+{build} --torch-backend={build}"


def _explained(error: str) -> str:
    known, line = recognise(error), error.strip().partition("\n")[0].rstrip(".")
    advice = f"{known[0].cause} {known[0].remedy}" if known else "Check `nvidia-smi` there."
    return f'With {_build()}, the error is "{line}". {advice}'


def _build() -> str:
    return f"torch {torch.__version__}" + (f" for CUDA {torch.version.cuda}" if torch.version.cuda else "")


def _major(version: str) -> int:
    return int(version.partition(".")[0])
