"""The `status` command."""

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

import trainer
from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cli.invocation import JsonOption, SetOption, command, print_json, say
from trainer.storage import locate

if TYPE_CHECKING:
    from trainer.commands.inspection.status import RunStatus

app = typer.Typer()

_PATIENCE_SECONDS = 15  # someone is waiting for the answer


@app.command()
def status(
    folder: Annotated[str | None, typer.Argument(metavar="DIR", help="A run's output_dir, also a URL.")] = None,
    config_file: Annotated[
        str | None,
        typer.Option("--config", metavar="FILE", help="Take storage_options, and the default DIR, from this."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show whether a run is running, stopped, failed, lost or done, and how far it is."""
    with command(as_json=as_json):
        from trainer.commands.inspection.status import status_of

        if overrides and not config_file:
            raise UsageError("--set changes a config, so it needs --config.")
        config = trainer.load_config(config_file, overrides or ()) if config_file else None
        if not (path := folder or (config and config.output_dir)):
            raise UsageError("Give a run's output_dir, or its --config.")
        options = config.storage_options if config else {}
        result = status_of(locate(path, options, timeout=_PATIENCE_SECONDS, patience=_PATIENCE_SECONDS))
    _say_status(result)
    if as_json:
        print_json(result)


def _say_status(run: "RunStatus") -> None:
    rows = {
        "State": f"{run.state} ({run.phase})" if run.phase else run.state,
        "Step": run.steps and f"{run.step:,} of {run.steps:,}",
        "Skipped": run.skipped_steps and f"{count(run.skipped_steps, 'step')}, which changed nothing",
        "Time left": run.seconds_left is not None and str(timedelta(seconds=round(run.seconds_left))),
        "Checkpoint": f"step {run.saved_step:,}" if run.saved_step else "none",
        "Updated": run.updated and f"{timedelta(seconds=round(max(time.time() - run.updated, 0)))} ago",
    }
    say(*(f"{name:<11} {value}" for name, value in rows.items() if value), *filter(None, [run.message]))
