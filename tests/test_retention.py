"""Which checkpoints are kept, and that pruning removes nothing but their own files."""

import shutil
import uuid
from pathlib import Path

import pytest

from trainer.checkpoint.format import Checkpoint, Health
from trainer.checkpoint.output import Output
from trainer.checkpoint.retention import Retention
from trainer.storage import LocalLocation, locate

STORED = Checkpoint.open(LocalLocation(Path(__file__).with_name("released") / "format-1/out/checkpoints/step-4"))


@pytest.fixture(params=["disk", "store"])
def output(request, tmp_path):
    path = str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"
    return Output(locate(path, {}, timeout=10, patience=10))


def save(output, step, *, last=1000):
    """A checkpoint of a run that saves every 10 steps."""
    marker = STORED.marker.model_copy(deep=True, update={"step": step})
    marker.provenance.config["train"]["steps"] = last
    marker.provenance.config["checkpoint"]["every"] = 10
    output.checkpoints.clear_draft(step)
    draft = output.checkpoints.at(step).draft()
    for name in marker.files:
        (draft / name).write((STORED.folder / name).read())
    output.checkpoints.commit(marker, draft)


def prune(output, keep, newest):
    Retention(output, keep, newest).prune(Health())
    return output.checkpoints.steps()


def test_saves_by_the_clock_do_not_push_out_the_scheduled_ones(output):
    kept = {}
    for step in (3, 6, 9, 10, 13, 16, 20, 23, 26, 30, 33):
        save(output, step)
        kept[step] = prune(output, 2, step)
    assert (kept[9], kept[16], kept[26], kept[33]) == ([6, 9], [10, 16], [10, 20, 26], [20, 30, 33])


def test_the_last_checkpoint_of_a_finished_run_outlives_its_extensions(output):
    for step, last in ((10, 15), (15, 15), (20, 30), (30, 30), (40, 99), (50, 99)):
        save(output, step, last=last)
    assert prune(output, 1, 50) == [15, 30, 50]


def test_what_a_user_has_put_or_renamed_among_the_checkpoints_is_not_pruned(output):
    folder = output.checkpoints.folder
    for step in (10, 20, 30):
        save(output, step)
    renamed = {f"step-5/{file.path}": (folder / "step-10" / file.path).read() for file in (folder / "step-10").files()}
    users_files = renamed | dict.fromkeys(
        ("step-10/notes", "step-20/.hidden", "step-7/a.png", "step-10-good/a"), b"mine"
    )
    for name, content in users_files.items():
        (folder / name).write(content)

    prune(output, 1, 30)
    assert not any((folder / f"step-{step}" / name).info() for step in (10, 20) for name in STORED.marker.files)
    assert {name: (folder / name).read() for name in users_files} == users_files
    assert output.checkpoints.newest_intact(before=31).marker.step == 30

    for step in (5, 7):
        save(output, step)
        output.checkpoints.open(step).verify()
    assert (folder / "step-7/a.png").read() == b"mine"
    assert Checkpoint.open(folder / "step-5-aside-1").marker.step == 10


def test_a_checkpoint_that_was_moved_to_another_disk_and_linked_is_left_alone(tmp_path):
    output = Output(LocalLocation(tmp_path / "out"))
    for step in (10, 20):
        save(output, step)
    link = tmp_path / "out/checkpoints/step-10"
    link.symlink_to(shutil.move(link, tmp_path / "elsewhere"))
    assert prune(output, 1, 20) == [10, 20]
    output.checkpoints.open(10).verify()
