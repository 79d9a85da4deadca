"""A save that finds the disk full waits for space."""

import errno
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.disks import small_disk
from tests.processes import ForkedJob, started_ranks
from tests.projects import saved_steps, sets
from trainer.checkpoint.folder import Checkpoints
from trainer.status import WAITING_FOR_SPACE, read_status
from trainer.storage import LocalLocation


def fill(file):
    with suppress(OSError), file.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


def is_waiting(output):
    status = read_status(LocalLocation(output))
    return status is not None and (status.state, status.phase) == ("running", WAITING_FOR_SPACE)


def test_a_save_waits_on_a_full_disk_says_so_and_can_be_stopped(project):
    disk = project.folder / "disk"
    settings = sets(
        f"output_dir={disk}/out",
        "train={steps: 100000, batch_size: 1, global_batch_size: 1, compile: false}",
        "checkpoint={every: 2, keep: 1000}",
        "distributed.heartbeat_timeout=10",
    )
    with ForkedJob(["run", "--config", project.file, *settings], prepare=small_disk(disk, 40_000)) as job:
        seen = Path(f"/proc/{job.process.pid}/root{disk}")  # the mount is the job's own
        job.wait_until(lambda: saved_steps(seen / "out"))
        fill(seen / "filler")
        job.wait_until(lambda: is_waiting(seen / "out"))
        status = read_status(LocalLocation(seen / "out"))
        assert "is full. Free" in status.message and f"saves step {status.step} and goes on" in status.message

        (seen / "filler").unlink()
        job.wait_until(lambda: max(saved_steps(seen / "out")) > status.step and not is_waiting(seen / "out"))
        Checkpoints(LocalLocation(seen / "out/checkpoints")).open(status.step).verify()

        fill(seen / "filler")
        job.wait_until(lambda: is_waiting(seen / "out"))
        newest = max(saved_steps(seen / "out"))
        job.process.terminate()
        log = job.finish(status=128 + signal.SIGTERM).log
    assert f"Step {newest + 2} is not saved, since the disk is full. The same command resumes from step {newest}" in log


def test_a_quota_that_refuses_the_marker_is_waited_for(project, seams, phases):
    def refuse(file, mode):
        is_marker = any(file.parent.glob("weights-*")) and any(file.parent.glob("optimizer-*"))
        if is_marker and "w" in mode and WAITING_FOR_SPACE not in phases:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    seams.set_internal("checkpoint undivided bytes", 1 << 30)
    seams.on_open(refuse)
    assert saved_steps(project.train("train.steps=1")) == [1] and phases.count(WAITING_FOR_SPACE) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_all_ranks_wait_for_one_whose_disk_is_full_for_longer_than_any_timeout(project, strategy):
    (full := project.folder / "full").touch()
    settings = sets(f"distributed.strategy={strategy}", "train.steps=2", "distributed.stall_timeout=15")
    with started_ranks(project.file, *settings, ranks=2, fault="full_disk:1:0", env={"FULL": str(full)}) as ranks:
        ranks[0].wait_until(lambda: is_waiting(project.output))
        began = time.monotonic()
        ranks[0].wait_until(lambda: time.monotonic() > began + 20)
        full.unlink()
        for rank in ranks:
            rank.finish()
    Checkpoints(LocalLocation(project.output / "checkpoints")).open(2).verify()
