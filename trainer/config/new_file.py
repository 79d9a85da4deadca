"""Helpers for `init` and `import`, which each write a new config file."""

import math
import re
from pathlib import Path

import yaml

from trainer.base.errors import UsageError
from trainer.storage import LocalLocation


def check_is_new(out: Path) -> None:
    if re.match(r"\w\w+:/", str(out)):  # a URL, less the slash that `Path` has dropped
        raise UsageError("--out should be a file on this machine, not a URL.")
    if LocalLocation(out).exists():
        raise UsageError(f"{out} exists already. Choose another name with --out.")


def output_dir_for(out: Path) -> str:
    return "runs/" + re.sub(r"[^\w.-]+", "-", out.stem)


def as_scalar(text: str) -> str:
    """One line of YAML that reads back as this very text."""
    style = None if text.isprintable() else '"'
    return yaml.safe_dump(text, allow_unicode=True, width=math.inf, default_style=style).removesuffix("...\n").strip()
