"""Optional libraries, imported when a run needs them."""

import importlib
import logging
import sys
from types import ModuleType

from trainer.errors import UsageError

# diffusers and peft import the first two wherever they are installed, which takes a second. With the third,
# importing bitsandbytes asks the hub for code on recent CPUs, and stalls on a node that cannot reach it.
_EAGERLY_IMPORTED = ("bitsandbytes", "torchao", "kernels")
_hidden: set[str] = set()


def hide_extras() -> None:
    """From other libraries, until `import_extra` asks for one. Only for a process that is ours alone."""
    _hidden.update(package for package in _EAGERLY_IMPORTED if package not in sys.modules)
    sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return _reveal(package, module) if package in _hidden else importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(f'{purpose} needs {package}. Run `pip install {package}` (the extra "{extra}").') from None


def _reveal(package: str, module: str) -> ModuleType:
    _hidden.remove(package)
    del sys.modules[package]
    logging.disable(logging.WARNING)  # they warn of missing kernels that are never used here
    try:
        return importlib.import_module(module)
    finally:
        logging.disable(logging.NOTSET)
