"""Optional libraries, imported when a run needs them."""

import importlib
import logging
import sys
from contextlib import ExitStack
from types import ModuleType

from trainer.errors import UsageError

EAGERLY_IMPORTED = ("bitsandbytes", "torchao")  # by diffusers and peft, wherever they are installed
_hidden: set[str] = set()


def hide_extras() -> None:
    """Hide the extras from other libraries until `import_extra` asks for one. Only for a process that we own."""
    _hidden.update(package for package in EAGERLY_IMPORTED if package not in sys.modules)
    sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]


def import_extra(module: str, extra: str | None, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return _reveal(package, module) if package in _hidden else importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        named = f' (the extra "{extra}")' if extra else ""
        raise UsageError(f"{purpose} needs {package}. Run `pip install {package}`{named}.") from None


def _reveal(package: str, module: str) -> ModuleType:
    _hidden.remove(package)
    del sys.modules[package]
    with ExitStack() as undo:
        # On recent CPUs, bitsandbytes has `kernels` fetch code from the hub, which stalls a node that cannot reach it.
        undo.callback(sys.modules.update, kernels=importlib.import_module("kernels"))
        sys.modules.update(dict.fromkeys(["kernels"]))  # type: ignore[arg-type]
        undo.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)  # both warn of missing kernels that are never used here
        return importlib.import_module(module)
