"""Random faults, each followed by a restart: `python -m tools.soak [--strategy ddp] [--faults 30] [--seed 0]`.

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
from pathlib import Path
from typing import Any

from tests.processes import run_ranks, started_ranks
from tests.projects import CAPTIONS, SIZES, Project, assert_identical_runs, photo, sets
from trainer.demo.model import build_tiny_sdxl

HEARTBEAT, TIMEOUT, STALL = 4, 6, 10
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
INJECTED = ("raise_in_training", "sleep_in_training", "raise_in_saving", "sleep_in_saving", "kill_in_saving")


def soak(folder: Path, strategy: str, faults: int, seed: int) -> None:
    rng, project = random.Random(seed), _create_project(folder)
    steps = 12 * faults  # more than the faults let it reach
    limits = {"heartbeat_timeout": HEARTBEAT, "timeout": TIMEOUT, "stall_timeout": STALL, "strategy": strategy}
    settings = sets(*(f"distributed.{key}={value}" for key, value in limits.items()), f"train.steps={steps}")
    settings += sets("train.global_batch_size=4", "checkpoint.keep=2")
    seconds: dict[str, list[float]] = defaultdict(list)
    for number in range(1, faults + 1):
        fault, rank = rng.choice([*SIGNALS, *SIGNALS, *INJECTED]), rng.randrange(2)
        seconds[fault].append(_inject_fault(project, settings, fault, rank, rng))
        print(f"{number:3}  {fault} on rank {rank}: ended in {seconds[fault][-1]:.1f} s", flush=True)

    resumed_from = run_ranks(project.file, *settings, "--json", ranks=2).result["resumed_from"]
    run_ranks(project.file, *settings, *sets(f"output_dir={folder / 'unbroken'}"), ranks=2)
    assert_identical_runs(project.output, folder / "unbroken", steps)
    print(f"{strategy}: {faults} faults in {resumed_from} steps; step {steps} equals the unbroken run's, bit for bit")
    for fault, times in sorted(seconds.items()):
        print(f"  {fault}: {len(times)} times, median {statistics.median(times):.1f} s, longest {max(times):.1f} s")


def _inject_fault(project: Any, settings: list[str], fault: str, rank: int, rng: random.Random) -> float:
    """Returns the seconds from the fault until the last rank has exited."""
    done = max((int(f.name.removeprefix("step-")) for f in project.output.glob("checkpoints/step-*")), default=0)
    when, delay = rng.randint(1, 3), rng.uniform(0, 1)
    injected = f"{fault}:{rank}:{when + done * fault.endswith('training')}" if fault in INJECTED else ""
    with started_ranks(project.file, *settings, ranks=2, fault=injected) as ranks:
        if injected:
            ranks[rank].wait_until(lambda: "fault strikes" in ranks[rank].log)
        else:  # at any moment of resuming, training or saving
            ranks[0].wait_until(lambda: "Training sdxl" in ranks[0].log)
            time.sleep(delay)
            ranks[rank].descendants()
            os.kill(ranks[rank].process.pid, SIGNALS[fault])
        began = time.monotonic()
        for job in ranks:
            job.finish(status=None, deadline=(STALL if "sleep" in fault else HEARTBEAT) + 15)
        seconds = time.monotonic() - began
        for job in ranks:
            job.assert_nothing_is_left()
    if fault == "SIGTERM":
        assert [job.status for job in ranks] == [143, 143], ranks[1 - rank].log
    else:
        culprits = json.loads((project.output / "incident.json").read_text())["culprits"]
        assert [culprit["rank"] for culprit in culprits] == [rank], ranks[1 - rank].log
    return seconds


def _create_project(folder: Path) -> Any:
    build_tiny_sdxl(words=["photo"]).save_pretrained(folder / "model")
    (folder / "photos").mkdir()
    for number, size in enumerate(SIZES):
        photo(number, size).save(folder / f"photos/{number}.png")
        (folder / f"photos/{number}.txt").write_text(CAPTIONS[number % len(CAPTIONS)])
    return Project(folder, folder / "model", folder / "photos")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), **vars(parser.parse_args()))
