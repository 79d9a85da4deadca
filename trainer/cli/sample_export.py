"""The `sample` and `export` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import trainer
from trainer.base.errors import UsageError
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

app = typer.Typer()

PromptOption = Annotated[list[str] | None, typer.Option(help="A prompt to generate images for. Repeatable.")]
PromptsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A file with one prompt per line.")]
ReferenceOption = Annotated[
    list[str] | None,
    typer.Option("--reference", metavar="FILE", help="An image to edit, or a ControlNet's condition. Repeatable."),
]
CheckpointOption = Annotated[
    str | None,
    typer.Option(
        metavar="WHICH",
        help="A step, its folder, a LoRA file, an exported model, `best` or `base`. Default: the newest.",
    ),
]
StrengthOption = Annotated[
    float, typer.Option(metavar="X", help="Scale what training has changed. 0 is the base model.")
]


class Format(StrEnum):
    LORA = "lora"
    PIPELINE = "pipeline"
    SINGLE_FILE = "single-file"
    CONTROLNET = "controlnet"


@app.command()
def sample(
    config_file: ConfigOption,
    prompt: PromptOption = None,
    prompts: PromptsOption = None,
    references: ReferenceOption = None,
    checkpoint: CheckpointOption = None,
    strength: StrengthOption = 1,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: samples/step-N in output_dir.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Generate images. The config's `sample` keys set their size, steps, guidance and parallelism."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        given = given_prompts(prompt, prompts)
        import_libraries()
        from trainer import sampling

        config = sampling.with_prompts(config, given, references)
        result = sampling.sample(config, checkpoint, out, strength, overrides or ())
    if as_json:
        print_json(result)


@app.command()
def export(
    config_file: ConfigOption,
    checkpoint: CheckpointOption = None,
    strength: StrengthOption = 1,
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
        from trainer.exporting import export_checkpoint

        exports = export_checkpoint(config, checkpoint, formats or (), out, strength, overrides or ())
    if as_json:
        print_json({"exports": exports})


def given_prompts(prompts: list[str] | None, file: Path | None) -> list[str] | None:
    """Those of --prompt and then of --prompts. None leaves the config's own."""
    return [*(prompts or ()), *(read_prompts(file) if file else ())] or None
