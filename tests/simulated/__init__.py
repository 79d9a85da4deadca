"""A simulated accelerator, `sim`, which enforces CUDA's rules on the CPU. It is no GPU: see docs/development.md.

torch cannot forget a device, so it needs a process of its own. Give that process `environment()`:

    run_ranks(config, ranks=2, env=simulated.environment())
    steadytune("plan", "--config", config, env=simulated.environment(memory=8 << 30))

It changes torch, Accelerate and DeepSpeed as a vendor's plug-in would, and nothing in `trainer`.
"""

import importlib
import json
import os
from functools import cache, partial
from pathlib import Path

from tests.simulated.import_hooks import after_import

NAME = "sim"
_VARIABLE = "SIMULATED_DEVICE"
_PARTS = {
    "torch": ("runtime", "kernels", "attention", "autocast", "pinning", "generators", "collectives"),
    "accelerate.state": ("for_accelerate",),
    "deepspeed": ("for_deepspeed",),
}


def environment(*, devices=2, memory=1 << 30, broken=None):
    """The variables that give a process, and every Python that it starts, that many devices of that many bytes.

    `broken` maps operators, such as `aten::mm`, to "wrong" or "hangs".
    """
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"devices": devices, "memory": memory, "broken": broken or {}}
    return {
        _VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(path),
        "TORCHDYNAMO_DISABLE": "1",  # bitsandbytes would spend minutes compiling kernels for a device it does not know
    }


def setting(name):
    return json.loads(os.environ[_VARIABLE])[name]


@cache
def install_if_asked():
    """Imports no library itself, since some of the product's processes must start without torch."""
    if _VARIABLE in os.environ:
        for library, parts in _PARTS.items():
            after_import(library, partial(_install, parts))


def _install(parts):
    for part in parts:
        importlib.import_module(f"{__name__}.{part}").install()
