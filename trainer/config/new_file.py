"""Helpers for `init` and `import`, which each write a new config file."""

import re
from pathlib import Path

from trainer.errors import UsageError


def check_is_new(out: Path) -> None:
    if out.exists():
        raise UsageError(f"{out} exists already. Choose another name with --out.")


def output_dir_for(out: Path) -> str:
    return "runs/" + re.sub(r"[^\w.-]+", "-", out.stem)
