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


class NvidiaCard(NamedTuple):
    name: str
    capability: int
    """The compute capability, such as 86 for 8.6."""
    driver: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10:.1f}) with driver {self.driver}"

    def driver_runs(self, cuda: str) -> bool:
        return _major(self.driver) >= _FIRST_DRIVER.get(_major(cuda), 0)

    def runs(self, architecture: str) -> bool:
        """Whether the card runs kernels of that architecture. `sm_80` serves 8.x only, and `compute_80` all later."""
        built_for = int(re.sub(r"\D", "", architecture))
        is_same_generation = built_for // 10 == self.capability // 10
        return built_for <= self.capability and (is_same_generation or architecture.startswith("compute"))


def why_unusable(device: torch.device) -> str | None:
    """Start an accelerator. If that fails, return the cause and the remedy."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch would warn of the same problem, on every rank
            devices.start(device)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cards, _ = _ask_nvidia_smi()
        return _mismatch(cards) or _explained(str(error))
    return None


def why_none_is_seen() -> str | None:
    """The cause and the remedy, if torch counts no GPU on a host that does not hide them.

    A host without `nvidia-smi` has none. One whose `nvidia-smi` fails or hangs has a broken driver.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    cards, output = _ask_nvidia_smi()
    if cards:
        hidden = f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}"
        return _mismatch(cards) or f"{_torch_build()} finds none, though `nvidia-smi` lists {cards[0]}. {hidden}."
    return _explained(output) if output.strip() else None


def _ask_nvidia_smi() -> tuple[list[NvidiaCard], str]:
    """The cards that `nvidia-smi` lists, and all that it printed. Unlike torch, it works without CUDA."""
    program = shutil.which("nvidia-smi")
    if not program:
        return [], ""
    command = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi gave no answer: {type(error).__name__}"
    rows = re.findall(r"^(.+), (\d+)\.(\d), ([\d.]+)$", done.stdout, re.MULTILINE)
    cards = [NvidiaCard(name, int(major + minor), driver) for name, major, minor, driver in rows]
    return cards, done.stdout + done.stderr


def _mismatch(cards: list[NvidiaCard]) -> str | None:
    """The problem and its remedy, if this build of torch does not suit one of the cards or its driver."""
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
        return f"{_torch_build()} {problem}, and the host has {card}. {_remedy(cards)}"
    return None


def _remedy(cards: list[NvidiaCard]) -> str:
    capabilities = {card.capability for card in cards}
    builds = [cuda for cuda, covered in _BUILDS.items() if capabilities.issubset(covered)]
    if not builds:
        return "No build of this torch covers these cards. Hide those that it lacks with CUDA_VISIBLE_DEVICES."
    for cuda in builds:
        if cards[0].driver_runs(cuda):
            return f"Install the build for CUDA {cuda}: {_install_command(cuda)}"
    cuda = builds[0]
    upgrade = f"Upgrade the driver to {_FIRST_DRIVER[_major(cuda)]} or later"
    return f"{upgrade}." if cuda == torch.version.cuda else f"{upgrade}, and then: {_install_command(cuda)}"


def _install_command(cuda: str) -> str:
    # uv knows where each build is published. Without the build in the version, the installed torch would satisfy it.
    version = torch.__version__.partition("+")[0]
    build = f"cu{cuda.replace('.', '')}"
    return f"pip install uv && python -m uv pip install torch=={version}+{build} --torch-backend={build}"


def _explained(error: str) -> str:
    known = recognise(error)
    line = error.strip().partition("\n")[0].rstrip(".")
    advice = f"{known[0].cause} {known[0].remedy}" if known else "Check `nvidia-smi` there."
    return f'With {_torch_build()}, the error is "{line}". {advice}'


def _torch_build() -> str:
    if torch.version.cuda:
        return f"torch {torch.__version__} for CUDA {torch.version.cuda}"
    return f"torch {torch.__version__}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])
