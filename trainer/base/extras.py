"""Optional libraries, imported when a run needs them."""

import importlib
import importlib.util
import logging
import sys
from contextlib import ExitStack
from types import ModuleType

from trainer.base.errors import UsageError

EAGERLY_IMPORTED = ("bitsandbytes", "torchao")  # by diffusers and peft, wherever they are installed
_hidden: set[str] = set()


def hide_extras() -> None:
    """Hide the extras from other libraries until `import_extra` asks for one. Only for a process that we own."""
    _hidden.update(package for package in EAGERLY_IMPORTED if package not in sys.modules)
    sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]


def import_installed_extras() -> None:
    """Import the extras before diffusers and peft do, which would let them reach the hub.

    This is for the Python API, where the process is the caller's, and hiding them would break its own imports.
    """
    for package in EAGERLY_IMPORTED:
        if package not in sys.modules and importlib.util.find_spec(package):
            _import_offline(package)


def import_extra(module: str, extra: str | None, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    if package in _hidden:
        _hidden.remove(package)
        del sys.modules[package]
    is_first_import = package in EAGERLY_IMPORTED and package not in sys.modules
    try:
        return _import_offline(module) if is_first_import else importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        named = f' (the extra "{extra}")' if extra else ""
        raise UsageError(f"{purpose} needs {package}. Run `pip install {package}`{named}.") from None


def _import_offline(module: str) -> ModuleType:
    """Import with `kernels` hidden. On recent CPUs, bitsandbytes would have it fetch code from the hub and run it."""
    with ExitStack() as undo:
        undo.callback(sys.modules.update, kernels=importlib.import_module("kernels"))
        sys.modules.update(dict.fromkeys(["kernels"]))  # type: ignore[arg-type]
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # both warn of missing kernels that are never used here
        return importlib.import_module(module)
