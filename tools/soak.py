"""Random faults, each followed by a restart: `python -m tools.soak [--strategy ddp ...] [--faults 25] [--seed 0]`.

It fails unless every fault ends the job in time with the right culprit, and the result is bit-identical to a clean run.
"""

import argparse
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.models import smallest_sdxl
from tests.processes import pipe, run_ranks, started_ranks
from tests.projects import CAPTIONS, SIZES, Project, flip_byte, photo, saved, saved_steps, sets, state_of

HEARTBEAT_TIMEOUT = 6
STEP_TIMEOUT = 8
STALL_TIMEOUT = 12
CHECKPOINT_EVERY = 5


class Fault(NamedTuple):
    name: str
    sends: signal.Signals | None = None
    """A signal for one rank, at a random moment."""
    plants: str = ""
    """A fault of tests/faults.py."""
    console: str = ""
    """`stalled` for a reader that reads nothing, or `closed` for one that has gone."""
    damages: str = ""
    """A pattern for the files, one of which then gets a flipped bit."""
    setting: str = ""

    @property
    def is_clean_stop(self) -> bool:
        return not self.plants and self.sends not in (signal.SIGKILL, signal.SIGSTOP)


FAULTS = (
    Fault("SIGKILL", signal.SIGKILL),
    Fault("SIGKILL, in a save", plants="kill_in_saving"),
    Fault("SIGKILL, then a flipped bit in a log", signal.SIGKILL, damages="*.json*"),
    Fault("SIGSTOP", signal.SIGSTOP),
    Fault("An exception, in a step", plants="raise_in_training"),
    Fault("An exception, in a save", plants="raise_in_saving"),
    Fault("A hang in a step, with a stalled console", plants="sleep_in_training", console="stalled"),
    Fault("A hang in a save", plants="sleep_in_saving"),
    Fault("SIGTERM, with a stalled console", signal.SIGTERM, console="stalled"),
    Fault("SIGHUP, with a closed console", signal.SIGHUP, console="closed"),
    Fault("SIGINT, then a flipped bit in its checkpoint", signal.SIGINT, damages="checkpoints/step-{step}/*"),
    Fault("The time limit", setting="train.max_minutes=0.05"),
)


@dataclass
class FaultCost:
    """What one injected fault has cost the run."""

    fault: Fault
    strategy: str
    struck_at: float
    step: int
    """The last step that was logged."""
    steps_lost: int = 0
    seconds: float = 0
    """From the fault to the end of the next attempt's first step."""


def soak(folder: Path, strategy: str, faults: int, rng: random.Random) -> list[FaultCost]:
    project = _create_project(folder)
    project.set(
        f"distributed.strategy={strategy}",
        f"distributed.heartbeat_timeout={HEARTBEAT_TIMEOUT}",
        f"distributed.timeout={STEP_TIMEOUT}",
        f"distributed.stall_timeout={STALL_TIMEOUT}",
        "optimizer.schedule=constant",
        "train.steps=100000",
        "train.compile=false",
        "train.global_batch_size=4",
        f"checkpoint.every={CHECKPOINT_EVERY}",
        "checkpoint.keep=3",
    )
    run_ranks(project.file, *sets("train.steps=1"), ranks=2)

    costs: list[FaultCost] = []
    schedule: list[Fault] = []
    while len(schedule) < faults:  # every fault once, in a random order, before any comes again
        schedule += rng.sample(FAULTS, len(FAULTS))
    for number, fault in enumerate(schedule[:faults], 1):
        costs.append(_inject(project, strategy, fault, rng, costs[-1] if costs else None))
        print(f"{strategy} {number:3}  {fault.name}, at step {costs[-1].step}", flush=True)

    last = max(cost.step for cost in costs) + 3
    with started_ranks(project.file, *sets(f"train.steps={last}"), ranks=2) as ranks:
        _await_first_step(project, ranks[0], costs[-1])
        for job in ranks:
            job.finish()
    run_ranks(project.file, *sets(f"train.steps={last}", f"output_dir={folder / 'unbroken'}"), ranks=2)
    for group in ("weights", "optimizer"):
        restarted = saved(project.output, last, group)
        unbroken = saved(folder / "unbroken", last, group)
        torch.testing.assert_close(restarted, unbroken, rtol=0, atol=0)
    print(f"{strategy}: after {faults} faults, step {last} equals the unbroken run's, bit for bit", flush=True)
    return costs


def _inject(project: Any, strategy: str, fault: Fault, rng: random.Random, previous: FaultCost | None) -> FaultCost:
    """Start the run, inject one fault, and check how the job ends. The start completes the `previous` fault's cost."""
    rank = rng.randrange(2)
    if fault.plants.endswith("training"):
        when = max(saved_steps(project.output)) + rng.randint(2, CHECKPOINT_EVERY + 1)  # a step
    else:
        when = rng.randint(1, 2)  # the first or second save
    env = {"FAULT": f"{fault.plants}:{rank}:{when}" if fault.plants else ""}
    with ExitStack() as stack:
        console = None
        reader = None
        if fault.console:
            console, reader = stack.enter_context(pipe(full=fault.console == "stalled"))
        settings = sets(fault.setting) if fault.setting else []
        hears_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # also if the soak runs under nohup
        options = {"env": env, "console": console, "prepare": hears_hangup}
        ranks = stack.enter_context(started_ranks(project.file, *settings, ranks=2, **options))
        _await_first_step(project, ranks[0], previous)
        if fault.console == "closed" and reader:
            reader.close()
        struck_at = None
        if fault.sends:
            time.sleep(rng.uniform(0, 1))
            ranks[rank].descendants()
            os.kill(ranks[rank].process.pid, fault.sends)
            struck_at = time.time()
        for job in ranks:
            job.finish(status=None, deadline=STALL_TIMEOUT + 45)
        for job in ranks:
            job.assert_nothing_is_left()

    log = f"{fault.name}, on rank {rank}:\n" + "".join(job.log for job in ranks)
    if fault.is_clean_stop:
        expected_status = 128 + fault.sends if fault.sends else 0
        assert all(job.status == expected_status for job in ranks), log
    else:
        assert (project.output / "incident.json").exists(), log
        culprits = json.loads((project.output / "incident.json").read_text())["culprits"]
        assert [culprit["rank"] for culprit in culprits] == [rank], log
    assert state_of(project.output) == ("stopped" if fault.is_clean_stop else "failed"), log
    line = _lines(project, "metrics.jsonl")[-1]
    if fault.damages:
        file = rng.choice(sorted(project.output.glob(fault.damages.format(step=line["step"]))))
        flip_byte(file, rng.randrange(file.stat().st_size))
    return FaultCost(fault, strategy, struck_at or line["time"], line["step"])


def _await_first_step(project: Any, job: Any, previous: FaultCost | None) -> None:
    began = time.time()

    def fresh(name: str) -> list[dict[str, Any]]:
        return [line for line in _lines(project, name) if began < line.get("time", 0) < time.time()]

    job.wait_until(lambda: fresh("metrics.jsonl") and fresh("starts.jsonl"), deadline=120)
    if previous:
        previous.steps_lost = max(previous.step - fresh("starts.jsonl")[-1]["step"], 0)
        previous.seconds = fresh("metrics.jsonl")[0]["time"] - previous.struck_at


def _lines(project: Any, name: str) -> list[dict[str, Any]]:
    lines = []
    for text in (project.output / name).read_bytes().splitlines():
        with suppress(ValueError):  # a line that is damaged, or still being written
            lines.append(json.loads(text))
    return lines


def _create_project(folder: Path) -> Any:
    smallest_sdxl().save_pretrained(folder / "model")
    (folder / "photos").mkdir()
    for number, size in enumerate(SIZES):
        photo(number, size).save(folder / f"photos/{number}.png")
        (folder / f"photos/{number}.txt").write_text(CAPTIONS[number % len(CAPTIONS)])
    return Project(folder, folder / "model", folder / "photos")


def _print_table(costs: list[FaultCost]) -> None:
    by_fault: dict[Fault, list[FaultCost]] = defaultdict(list)
    for cost in costs:
        by_fault[cost.fault].append(cost)
    print("| Fault | Count | Most steps lost: `ddp` | Sharded | Seconds to the next step: median | Longest |")
    print("|---" * 6 + "|")
    for fault in FAULTS:
        if fault not in by_fault:
            continue
        seconds = [cost.seconds for cost in by_fault[fault]]
        lost_under_ddp = [cost.steps_lost for cost in by_fault[fault] if cost.strategy == "ddp"]
        lost_when_sharded = [cost.steps_lost for cost in by_fault[fault] if cost.strategy != "ddp"]
        cells = (
            fault.name,
            len(seconds),
            max(lost_under_ddp, default=""),
            max(lost_when_sharded, default=""),
            f"{statistics.median(seconds):.1f}",
            f"{max(seconds):.1f}",
        )
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", nargs="+", default=["ddp", "zero2", "zero3", "fsdp2"])
    parser.add_argument("--faults", type=int, default=25, help="for each strategy")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    rng = random.Random(arguments.seed)
    costs = []
    for strategy in arguments.strategy:
        with tempfile.TemporaryDirectory() as scratch:
            costs += soak(Path(scratch), strategy, arguments.faults, rng)
    _print_table(costs)


if __name__ == "__main__":
    main()
