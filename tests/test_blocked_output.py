"""No console, log file, tracker or report can block or end a step, a save or an exit."""

import fcntl
import json
import os
import pty
import signal
import sys
import termios
import threading
import weakref
from contextlib import ExitStack
from functools import partial

import pytest

import trainer
from tests.processes import ForkedJob, Job, pipe, started_ranks
from tests.projects import assert_identical_runs, metrics, saved_steps, sets, state_of
from trainer.base.concurrency import Background
from trainer.report.best_effort import BestEffortWriter

DEADLINE = 60
ENDLESS = sets("train.steps=100000", "train.compile=false", "checkpoint.every=100000")
CALLBACKS = ("validation={split: 0.01, levels: 1, every: 2}", "sample={prompts: [a dog], steps: 1, every: 2}")


@pytest.fixture
def project(project):
    return project.set("train.global_batch_size=2")


def wait_for_steps(job, project, more=2):
    file = project.output / "metrics.jsonl"

    def logged():
        return file.read_text().count("\n") if file.exists() else 0

    wanted = logged() + more
    job.wait_until(lambda: logged() >= wanted)


def assert_stopped_and_saved(job, project, signal_number):
    job.finish(128 + signal_number, deadline=60)
    assert saved_steps(project.output) == [metrics(project.output)[-1]["step"]]
    assert state_of(project.output) == "stopped"


def test_two_ranks_finish_behind_a_reader_that_has_stalled(project):
    with pipe(full=True) as (path, _), started_ranks(project.file, "--json", ranks=2, console=path) as ranks:
        for job in ranks:
            job.finish(deadline=120)
    assert len(metrics(project.output)) == 6 and state_of(project.output) == "done"


def test_a_stuck_step_ends_the_job_behind_a_reader_that_has_stalled(project):
    command, fault = ["run", "--config", project.file, *sets("distributed.timeout=3")], "sleep_in_training:0:4"
    with pipe(full=True) as (path, _), ForkedJob(command, {"FAULT": fault}, console=path) as job:
        job.finish(1, deadline=60)
    assert "made no progress" in json.loads((project.output / "incident.json").read_text())["cause"]
    assert saved_steps(project.output) == [2, 3]


def test_a_reader_that_comes_back_gets_every_line_and_native_writes_never_wait():
    script = (
        "import os, sys, time\n"
        "from trainer.base.process import never_blocking\n"
        "with never_blocking('stdout'):\n"
        "    for number in range(50_000): print(number)\n"
        "    while os.fstat(1).st_rdev != os.stat(os.devnull).st_rdev: time.sleep(0.05)\n"
        "    os.write(1, b'native' * 100_000)\n"
        "    open('printed', 'w').close()\n"
    )
    reader = "until [ -e printed ]; do sleep 0.05; done; cat"
    with Job(["sh", "-c", f'"$0" -c "$1" | ({reader})', sys.executable, script]) as job:
        assert job.finish(deadline=60).log.split() == list(map(str, range(50_000)))


def test_ctrl_c_saves_although_it_has_ended_the_reader_too(project):
    with pipe() as (path, reader), ForkedJob(["run", "--config", project.file, *ENDLESS], console=path) as job:
        wait_for_steps(job, project)
        reader.close()
        wait_for_steps(job, project)
        os.kill(job.process.pid, signal.SIGINT)
        assert_stopped_and_saved(job, project, signal.SIGINT)


def test_a_full_disk_under_the_log_changes_nothing(project):
    with ForkedJob(["run", "--config", project.file, "--json"], console="/dev/full") as job:
        job.finish()
    assert saved_steps(project.output) == [2, 4, 6]


@pytest.mark.parametrize("nohup", [False, True])
def test_a_terminal_that_closes_saves_and_stops_the_run_except_under_nohup(project, nohup):
    master, slave = pty.openpty()
    terminal = os.ttyname(slave)
    command, prepare = ["run", "--config", project.file, *ENDLESS], partial(log_in, terminal, nohup=nohup)
    with ExitStack() as stack:
        stack.callback(os.close, slave)
        job = stack.enter_context(ForkedJob(command, {"TERM": "xterm"}, prepare=prepare, console=terminal))
        try:
            wait_for_steps(job, project)
            assert b"\x1b[?25l" in os.read(master, 1 << 16), "it draws its bar"
        finally:
            os.close(master)
        if nohup:
            wait_for_steps(job, project, more=5)
            os.kill(job.process.pid, signal.SIGTERM)
        assert_stopped_and_saved(job, project, signal.SIGTERM if nohup else signal.SIGHUP)


def log_in(terminal, *, nohup):
    os.setsid()
    fcntl.ioctl(os.open(terminal, os.O_RDWR), termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)


def test_files_that_cannot_be_written_cost_only_warnings(project, caplog):
    names = ("metrics.jsonl", "validation.jsonl", "starts.jsonl", "config.yaml", "report.html", "status.json")
    for name in names:
        (project.output / name / "in the way").mkdir(parents=True)
    (project.output / "samples").touch()
    project.train(*CALLBACKS, "train.steps=4")
    assert saved_steps(project.output) == [2, 4] and (project.output / "export/README.md").exists()
    for name in names:
        assert caplog.text.count(f"{name} cannot be written") == 1
    assert "goes on without the samples of step 4" in caplog.text


def test_a_log_catches_up_once_its_disk_has_room_again(project, seams, caplog):
    def fail(file, mode):
        if file.name == "metrics.jsonl" and "a" in mode and "No space" not in caplog.text:
            file.write_text(file.read_text() + '{"step": 2, "lo')
            raise OSError(5, "No space or worse")

    seams.on_open(fail)
    project.train()
    assert "metrics.jsonl cannot be written" in caplog.text
    assert [line["step"] for line in metrics(project.output)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("tracker_call", ["start", "log"])
def test_a_log_a_report_and_a_tracker_that_block_hold_up_only_the_very_end(project, seams, caplog, tracker_call):
    from accelerate.tracking import TensorBoardTracker

    seams.callback((released := threading.Event()).set)
    seams.set_internal("report close seconds", 1)
    seams.wrap(TensorBoardTracker, tracker_call, lambda *_, **__: released.wait())
    seams.wrap(os, "replace", lambda move, old, new: released.wait() if ".html" in str(new) else move(old, new))
    seams.on_open(lambda file, mode: file.name == "metrics.jsonl" and "a" in mode and released.wait())
    project.train("report.trackers=[tensorboard]")
    assert saved_steps(project.output) == [2, 4, 6] and state_of(project.output) == "done"
    for name in ("tensorboard", "report.html", "metrics.jsonl"):
        assert f"{name} after 1 s, so it may be incomplete" in caplog.text


def test_a_tracker_that_cannot_start_is_one_warning(project, caplog):
    project.output.mkdir()
    (project.output / "tensorboard").touch()
    project.train("report.trackers=[tensorboard]", "train.steps=2")
    assert caplog.text.count("tensorboard cannot be written") == 1


def test_an_exit_handler_that_waits_for_ever_does_not_keep_the_process():
    script = (
        "import atexit, time, trainer.cli, trainer.base.process\n"
        "trainer.base.process._CLEAN_UP_SECONDS = 0.1\n"
        "atexit.register(time.sleep, 1e6)\n"
        "trainer.cli.main(['status', 'nowhere'])\n"
    )
    with Job([sys.executable, "-c", script]) as job:
        job.finish(2, deadline=60)


def test_a_damaged_key_in_any_log_costs_only_its_line(project, caplog):
    settings = (*CALLBACKS, "train.steps=4", "optimizer.schedule=constant")
    unbroken = project.train(*settings, into="unbroken")
    project.train(*settings, "train.steps=2")
    damage = {"validation.jsonl": "test", "starts.jsonl": "run", "samples/index.jsonl": "images"}
    for name, key in damage.items():
        (file := project.output / name).write_text(file.read_text().replace(f'"{key}"', f'"{key[:-1]}#"', 1))
    assert trainer.train(project.config(*settings)).resumed_from == 2
    assert_identical_runs(project.output, unbroken, 4)
    validations = metrics(project.output, "validation.jsonl")
    assert [(line["step"], "tes#" in line) for line in validations] == [(0, True), (2, False), (4, False)]
    assert caplog.text.count("Passing over 1 unreadable line") == 3 and "cannot be written" not in caplog.text


def test_the_background_keeps_one_thread_and_neither_it_nor_an_argument_for_longer_than_needed():
    background = Background()
    argument, freed = threading.Event(), threading.Event()
    weakref.finalize(argument, freed.set)
    thread = background.submit(threading.current_thread).result(DEADLINE)
    assert background.submit(lambda _: threading.current_thread(), argument).result(DEADLINE) is thread
    del argument
    assert freed.wait(DEADLINE)
    del background
    thread.join(DEADLINE)
    assert not thread.is_alive()


def test_a_repeated_write_goes_on_after_a_failure(caplog):
    attempts = threading.Semaphore(0)

    def fail():
        attempts.release()
        raise OSError("planted")

    writer = BestEffortWriter("status.json")
    writer.repeat(fail, 0.001)
    assert all(attempts.acquire(timeout=DEADLINE) for _ in range(3))
    BestEffortWriter.close_all([writer], DEADLINE)
    assert caplog.text.count("status.json cannot be written") == 1
