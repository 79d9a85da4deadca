"""train.py with a fault built in. FAULT holds `name:rank:number`, several separated by spaces."""

import os
import signal
import sys
import time

from trainer.cli import main


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def send(signal_number):
    os.kill(os.getpid(), signal_number)


def at_step(step, signal_number):
    """After the step's gradients, before its update."""
    from trainer import activity
    from trainer.cluster.engine import Engine

    before(Engine, "step", lambda *_: activity.current().done + 1 == step and send(signal_number))


def kill_at_step(step):
    at_step(step, signal.SIGKILL)


def terminate_at_step(step):
    at_step(step, signal.SIGTERM)


def kill_in_save(number):
    """In this process's save of that number, once the weights are on disk and the optimizer's state is not."""
    from trainer.storage import LocalLocation

    saves = []

    def count(location, _):
        if location.path.name.startswith("optimizer-"):
            saves.append(location)
            if len(saves) == number:
                send(signal.SIGKILL)

    before(LocalLocation, "write", count)


def on_encoding(action):
    import torch.distributed

    from trainer.families.base import Family

    calls = []

    def intercept(*_):
        assert not torch.distributed.is_initialized(), "a process group exists during preprocessing"
        calls.append(None)
        action(len(calls))

    before(Family, "encode_images", intercept)


def slow_encoding(seconds):
    on_encoding(lambda call: call == 1 and time.sleep(seconds))


def kill_in_encoding(batch):
    on_encoding(lambda call: call == batch and (time.sleep(1), send(signal.SIGKILL)))


def freeze_in_encoding(batch):
    on_encoding(lambda call: call == batch and (time.sleep(1), send(signal.SIGSTOP)))


def raise_in_encoding(batch):
    def fail(call):
        if call == batch:
            raise ZeroDivisionError("planted")

    on_encoding(fail)


def run(arguments):
    for fault in os.environ.get("FAULT", "").split():
        name, rank, number = fault.split(":")
        if rank == os.environ.get("RANK", "0"):
            globals()[name](int(number))
    main(arguments)


def run_forked(arguments, environment, folder, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    run(arguments)


if __name__ == "__main__":
    run(["run", *sys.argv[1:]])
