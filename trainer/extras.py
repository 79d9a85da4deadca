"""Optional libraries, imported when a run needs them."""

import importlib
from types import ModuleType

from trainer.errors import UsageError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(f'{purpose} needs {package}. Run `pip install {package}` (the extra "{extra}").') from None
