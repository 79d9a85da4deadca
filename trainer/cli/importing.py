"""The `import` command."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.invocation import JsonOption, command, print_json, say

app = typer.Typer()


@app.command("import")
def import_(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The other trainer's config or data file: TOML, JSON or YAML.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config file to write.")] = Path("steadytune.yaml"),
    as_json: JsonOption = False,
) -> None:
    """Convert a config of kohya, SimpleTuner, ai-toolkit or OneTrainer, and list what is not carried over."""
    with command(as_json=as_json):
        from trainer.commands.importing import describe, import_config

        result = import_config(file, out)
    say(*describe(result), "", f"Wrote {out}. `steadytune plan` shows its steps and memory.")
    if as_json:
        print_json(result)
