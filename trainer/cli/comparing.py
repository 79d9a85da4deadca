"""The `compare` command."""

from typing import Annotated

import typer

import trainer
from trainer.cli.invocation import JsonOption, LocalRankOption, SetOption, command, import_libraries, print_json
from trainer.cli.sample_export import PromptOption, PromptsOption, ReferenceOption, given_prompts

app = typer.Typer()


@app.command()
def compare(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="The runs' output_dirs, also URLs.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for index.html and the pictures.")],
    prompt: PromptOption = None,
    prompts: PromptsOption = None,
    references: ReferenceOption = None,
    strengths: Annotated[
        list[float] | None, typer.Option("--strength", metavar="X", help="A strength. Repeatable. Default: 1.")
    ] = None,
    steps: Annotated[
        list[int] | None, typer.Option("--step", metavar="N", help="A step. Repeatable. Default: about 8 of each run.")
    ] = None,
    scores: Annotated[bool, typer.Option("--scores", help="Score likeness, copying and diversity.")] = False,
    score_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Score with this DINOv2. Default: facebook/dinov2-small.")
    ] = None,
    config_file: Annotated[
        str | None, typer.Option("--config", metavar="FILE", help="Take storage_options from this.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Write a page with the runs' snapshots side by side, sampled by the first run's `sample` keys."""
    with command(as_json=as_json):
        options = trainer.load_config(config_file).storage_options if config_file else {}
        given = given_prompts(prompt, prompts)
        import_libraries()
        from trainer.commands import compare as comparison

        model = score_model or (comparison.scores.DEFAULT_MODEL if scores else None)
        choices = strengths or (), steps or (), model, overrides or (), options
        result = comparison.compare(comparison.Request(folders, out, given, references, *choices))
    if as_json:
        print_json(result)
