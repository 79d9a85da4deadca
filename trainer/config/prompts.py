"""Reading a file of prompts."""

from pathlib import Path

from trainer.config.loading import read_config_text
from trainer.errors import UsageError


def read_prompts(file: Path) -> list[str]:
    """Read one prompt per line, skipping lines that are blank or begin with #."""
    lines = (line.strip() for line in read_config_text(file).split("\n"))
    if not (prompts := [line for line in lines if line and not line.startswith("#")]):
        raise UsageError(f"{file} holds no prompt.")
    return prompts
