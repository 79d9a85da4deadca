"""The `steadytune` command. This package only parses arguments, calls the rest of the program, and prints.

A command imports what it needs when it runs, so that `--help` and a wrong config answer at once, without torch.
"""

import os
from collections.abc import Sequence

from trainer.base.process import limit_clean_up, never_blocking
from trainer.cli.commands import app

# The libraries' own progress bars and notices would interrupt ours, once for each rank.
_QUIET_LIBRARIES = {
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def main(arguments: Sequence[str] | None = None) -> None:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    with never_blocking("stderr"):
        try:
            app(arguments, prog_name="steadytune")
        except SystemExit as end:
            limit_clean_up(int(end.code or 0))
            raise
