"""The commands that examine a machine: `doctor` and `selftest`."""

from collections import Counter
from typing import Annotated

import typer

from trainer.base.text import size
from trainer.cli.invocation import JsonOption, LocalRankOption, command, print_json, say, this_rank
from trainer.commands.doctor import LogReport, MachineReport, examine_log, examine_machine
from trainer.commands.selftest.checks import Check, CheckOutcome, check_names, faster_settings
from trainer.diagnosis.machine import Machine, describe_machine

app = typer.Typer()


@app.command()
def doctor(
    log: Annotated[str | None, typer.Option(metavar="FILE", help="Any trainer's log, or - for standard input.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, or explain a failed run's log."""
    with command(as_json=as_json):
        report = examine_machine() if log is None else examine_log(log)

    result: dict[str, object]
    if isinstance(report, LogReport):
        _say_log_report(report)
        result = {"findings": report.findings}
    else:
        _say_machine_report(report)
        hazards = [hazard.model_dump(include={"problem", "remedy", "source"}) for hazard in report.hazards]
        result = {"machine": report.machine.model_dump(), "hazards": hazards, "gpu_problems": report.gpu_problems}
    if as_json:
        print_json(result)


def _say_machine_report(report: MachineReport) -> None:
    machine = report.machine
    network = ", ".join(report.network_interfaces)
    if machine.has_rdma:
        network = f"InfiniBand or RoCE; {network}"
    variables = " ".join(f"{name}={value}" for name, value in machine.variables.items())
    say(
        f"Versions   {_describe_versions(machine)}",
        f"GPUs       {_describe_gpus(machine)}",
        f"Memory     {size(report.free_memory_bytes)} free, /dev/shm {size(machine.shared_memory_bytes or 0)}",
        f"Disk       {size(report.free_disk_bytes)} free in the working folder",
        f"Network    {network}",
        f"Compiler   {report.compiler or 'none, so train.compile will not work'}",
        f"Variables  {variables or 'none for NCCL or gloo'}",
        "",
    )
    for problem in report.gpu_problems:
        say(f"Warning: {problem}")
    for hazard in report.hazards:
        say(f"Warning: {hazard} (Source: {hazard.source})")
    if not (report.gpu_problems or report.hazards):
        say("No known hazard.")
    say(
        "`steadytune selftest` tries the GPUs. To test a cluster, add `--phase check` to the command that trains on it."
    )


def _say_log_report(report: LogReport) -> None:
    for finding in report.findings:
        say(
            f"{finding.title}.",
            f"  Log:    {finding.evidence}",
            f"  Cause:  {finding.cause}",
            f"  Remedy: {finding.remedy}",
        )
    if report.is_empty:
        say("This log is empty. Errors go to standard error, so save a job's output with `> job.log 2>&1`.")
    elif not report.findings:
        say(
            "Nothing in this log is recognised. For a hang, run again with NCCL_DEBUG=INFO and give every host's log:",
            "  cat *.log | steadytune doctor --log -",
        )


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
        check_names(only or ())
        from trainer.commands.selftest.runner import run_checks

        outcomes = run_checks(only or (), timeout)
    if this_rank() != 0:  # a launcher would end rank 0 before it has printed, if another rank failed first
        return

    machine = describe_machine()
    faster = faster_settings(outcomes)
    checks = [_describe_check(check, outcome) for check, outcome in outcomes.items()]
    failed = [check.name for check, outcome in outcomes.items() if outcome.result == "failed"]
    say(f"Versions: {_describe_versions(machine)}", f"GPUs: {_describe_gpus(machine)}", "")
    _say_markdown_row("Check", "Result", "Detail")
    _say_markdown_row("-" * 19, "-" * 7, "---")
    for check in checks:
        _say_markdown_row(**check)
    flags = " ".join(f"--set {setting}" for setting in faster)
    say("", f"Safe and faster here: {flags or 'nothing that was tried'}")
    say(f"Failed: {', '.join(failed)}" if failed else "No check failed.")
    if as_json:
        print_json({"checks": checks, "faster": faster, "machine": machine.model_dump()})
    raise typer.Exit(1 if failed else 0)


def _describe_check(check: Check, outcome: CheckOutcome) -> dict[str, str]:
    detail = " ".join(outcome.detail.split())
    if outcome.speedup:
        detail += f"; {outcome.speedup:.2f} times the default's speed"
    return {"name": check.name, "result": outcome.result, "detail": detail}


def _say_markdown_row(name: str, result: str, detail: str) -> None:
    escaped = detail.replace("|", r"\|")
    say(f"| {name:<19} | {result:<7} | {escaped} |")


def _describe_versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions.items())


def _describe_gpus(machine: Machine) -> str:
    if not machine.gpus:
        return "none that torch can use"
    gpus = ", ".join(f"{number} x {name}" for name, number in Counter(machine.gpus).items())
    return f"{gpus}, driver {machine.driver or 'unknown'}"
