"""The commands. Each imports what it needs when it runs, so that `--help` and a wrong config answer at once."""

from enum import StrEnum
from typing import Annotated

import typer

import trainer
from trainer.base.errors import UsageError
from trainer.base.streams import never_blocking
from trainer.cli import caching, comparing, doctor, importing, inspecting, sample_export, selftest, status
from trainer.cli.invocation import (
    ConfigOption,
    JsonOption,
    LocalRankOption,
    SetOption,
    StrictGroup,
    command,
    import_libraries,
    is_distributed,
    print_json,
)
from trainer.cluster.topology import separate_tasks

app = typer.Typer(
    cls=StrictGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class Phase(StrEnum):
    ALL = "all"
    PREPROCESS = "preprocess"
    TRAIN = "train"
    CHECK = "check"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"steadytune {trainer.__version__}")
        raise typer.Exit


@app.callback()
def steadytune(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Fine-tune diffusion models, from one GPU to many nodes."""
    if context.invoked_subcommand not in ("run", "sample", "compare", "selftest"):  # whose ranks work together
        context.with_resource(separate_tasks())


@app.command()
@never_blocking("stdout")  # the other commands exist to print, and may wait for a pager
def run(
    context: typer.Context,
    config_file: ConfigOption,
    overrides: SetOption = None,
    phase: Annotated[Phase, typer.Option(help="Run only this phase.")] = Phase.ALL,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="With --phase preprocess: run as job I of N independent jobs.")
    ] = None,
    as_json: JsonOption = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Encode what is missing from the cache, train, and export. Run the same command again to resume."""
    result: object
    if shard is not None:
        context.with_resource(separate_tasks())
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        if shard is not None and phase is not Phase.PREPROCESS:
            raise UsageError("--shard splits preprocessing, so it needs --phase preprocess.")
        if phase in (Phase.ALL, Phase.PREPROCESS) and not config.demo and not is_distributed():
            from trainer.data.sources import check_sources_exist

            check_sources_exist(config)  # the run does so too, but only after seconds of imports
        import_libraries()
        if phase is Phase.CHECK:
            from trainer.checks import check_only

            result = check_only(config)
        elif phase is Phase.PREPROCESS:
            result = trainer.preprocess(config, shard=shard)
        else:
            result = trainer.train(config, preprocess=phase is Phase.ALL)
    if as_json:
        print_json(result)


app.add_typer(status.app)
app.add_typer(sample_export.app)
app.add_typer(comparing.app)
app.add_typer(inspecting.app)
app.add_typer(importing.app)
app.add_typer(doctor.app)
app.add_typer(selftest.app)
app.add_typer(caching.app, name="cache")
