"""The `selftest` command."""

from collections.abc import Mapping
from typing import Annotated

import typer

from trainer.base.errors import UsageError
from trainer.cli.doctor import describe_gpus, describe_versions
from trainer.cli.invocation import JsonOption, LocalRankOption, command, own_rank, print_json, say
from trainer.commands.selftest.checks import CHECKS, Check, Outcome
from trainer.diagnosis.machine import describe_machine

app = typer.Typer()

_WORTHWHILE = 1.05


@app.command()
def selftest(
    only: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Run only this check. Repeatable.")] = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=400, metavar="SECONDS", help="Each check's deadline. Compiling gets four times.")
    ] = 120,
    as_json: JsonOption = False,
    _local_rank: LocalRankOption = 0,
) -> None:
    """Try this machine on tiny models, alone or under a launcher. It needs no download."""
    with command(as_json=as_json):
        names = [check.name for check in CHECKS]
        if unknown := [name for name in only or () if name not in names]:
            raise UsageError(f"There is no check `{unknown[0]}`. There are: {', '.join(names)}.")
        from trainer.commands.selftest.runner import run_checks

        outcomes = run_checks(only or (), timeout)
    if own_rank():  # a launcher would end rank 0 before it has printed, if another rank failed first
        return
    machine, faster = describe_machine(), faster_settings(outcomes)
    checks = [{"name": c.name, "result": o.result, "detail": _detail(o)} for c, o in outcomes.items()]
    failed = [check["name"] for check in checks if check["result"] == "failed"]
    say(
        f"Versions: {describe_versions(machine)}",
        f"GPUs: {describe_gpus(machine)}",
        "",
        *(f"| {name:<19} | {result:<7} | {detail} |" for name, result, detail in _rows(checks)),
        "",
        f"Safe and faster here: {' '.join(f'--set {setting}' for setting in faster) or 'nothing that was tried'}",
        f"Failed: {', '.join(failed)}" if failed else "No check failed.",
    )
    if as_json:
        print_json({"checks": checks, "faster": faster, "machine": machine.model_dump()})
    raise typer.Exit(1 if failed else 0)


def faster_settings(outcomes: Mapping[Check, Outcome]) -> list[str]:
    """For each key, the fastest value that has passed, if it is faster than the default."""
    best = {}
    for check, outcome in sorted(outcomes.items(), key=lambda pair: pair[1].speedup or 0):
        if (outcome.speedup or 0) >= _WORTHWHILE:
            *_, (key, value) = check.settings.items()
            best[key] = str(value).lower()
    return [f"{key}={value}" for key, value in sorted(best.items())]


def _detail(outcome: Outcome) -> str:
    speed = f"; {outcome.speedup:.2f} times the default's speed" if outcome.speedup else ""
    return " ".join(outcome.detail.split()) + speed


def _rows(checks: list[dict[str, str]]) -> list[tuple[str, ...]]:
    """A Markdown table's."""
    cells = (tuple(cell.replace("|", r"\|") for cell in check.values()) for check in checks)
    return [("Check", "Result", "Detail"), ("-" * 19, "-" * 7, "---"), *cells]
