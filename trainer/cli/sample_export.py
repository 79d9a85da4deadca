"""The `sample` and `export` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import trainer
from trainer.cli.invocation import (
    ConfigOption,
    JsonOption,
    LocalRankOption,
    SetOption,
    command,
    import_libraries,
    is_distributed,
    print_json,
)
from trainer.config.prompts import read_prompts
from trainer.errors import UsageError

app = typer.Typer()

CheckpointOption = Annotated[
    str | None,
    typer.Option(
        metavar="WHICH",
        help="A step, a checkpoint's folder, a LoRA file, an exported model, `best` or `base`. Default: the newest.",
    ),
]


class Format(StrEnum):
    LORA = "lora"
    PIPELINE = "pipeline"
    SINGLE_FILE = "single-file"
    CONTROLNET = "controlnet"


@app.command()
def sample(
    config_file: ConfigOption,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to generate images for. Repeatable.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with one prompt per line.")] = None,
    references: Annotated[
        list[str] | None,
        typer.Option("--reference", metavar="FILE", help="An image to edit, or a ControlNet's condition. Repeatable."),
    ] = None,
    checkpoint: CheckpointOption = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: samples/step-N in output_dir.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Generate images. The config's `sample` keys set their size, steps, guidance and parallelism."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        given = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
        import_libraries()
        result = trainer.sample(config, given or None, references=references, checkpoint=checkpoint, out=out)
    if as_json:
        print_json(result)


@app.command()
def export(
    config_file: ConfigOption,
    checkpoint: CheckpointOption = None,
    formats: Annotated[
        list[Format] | None, typer.Option("--format", help="A format to write. Repeatable. Default: the run's own.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: export/step-N in output_dir.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint or a LoRA in other formats."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        if is_distributed():
            raise UsageError("`export` runs in one process. Run it without a launcher.")
        import_libraries()
        exports = trainer.export_checkpoint(config, checkpoint=checkpoint, formats=formats or (), out=out)
    if as_json:
        print_json({"exports": exports})
