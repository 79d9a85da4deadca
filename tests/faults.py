"""train.py with a fault built in. FAULT holds `name:rank:number`, several separated by spaces."""

import ctypes
import itertools
import json
import math
import os
import re
import signal
import sys
import time
from importlib import metadata
from pathlib import Path

from trainer.cli import main

AND = "&&"  # between commands that share a process, and so its imports


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def send(signal_number):
    os.kill(os.getpid(), signal_number)


def at_step(step, action):
    """After the step's gradients, before its update."""
    from trainer import activity
    from trainer.training import loop

    before(loop, "learning_rate", lambda *_: activity.current().done + 1 == step and action())


def kill_at_step(step):
    at_step(step, lambda: send(signal.SIGKILL))


def terminate_at_step(step):
    at_step(step, lambda: send(signal.SIGTERM))


def once_kill_at_step(step):
    if not Path("killed").exists():
        at_step(step, lambda: (Path("killed").touch(), send(signal.SIGKILL)))


def wait_for_signal_at_step(step):
    at_step(step, lambda: (print("waiting for a signal", flush=True), signal.pause()))


def compare_weights_at_step(step):
    import torch

    from trainer.parallel.engines import Engine

    def compare(engine, _):
        if next(steps) == step:
            own = torch.cat([parameter.detach().flatten().float() for parameter in engine.model.parameters()])
            torch.distributed.all_gather(both := [torch.empty_like(own), torch.empty_like(own)], own)
            print("the ranks' weights are", "equal" if torch.equal(*both) else "apart", flush=True)

    steps = itertools.count(1)
    before(Engine, "step", compare)


def count_exchanges(_):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from trainer import activity
    from trainer.parallel.engines import Engine

    def exchange(group, bucket):
        if bucket.is_last() and activity.current().name == activity.TRAINING:
            print(f"exchange in step {activity.current().done + 1}", flush=True)
        return allreduce_hook(group, bucket)

    def check_views(engine, _):
        if any(
            p.grad is not None and p.grad.untyped_storage().nbytes() == p.grad.nbytes for p in engine.model.parameters()
        ):
            print("a gradient is not in its bucket", flush=True)

    before(Engine, "warm_up", lambda engine, _: engine.model.register_comm_hook(None, exchange))
    before(Engine, "backward", check_views)


def flat_engine(_):
    """Without the graphs, which need a GPU."""
    from trainer.parallel import engines

    engines.DdpEngine = engines.FlatEngine


def poison_step(step):
    from trainer.training import step as backprop

    before(backprop, "compute_loss", lambda _, __, batch, ___: batch.plan.step == step and batch.noisy.fill_(math.nan))


def small_parts(_):
    from trainer.checkpoint import saving

    saving.PART_BYTES = 100_000


def hold_uploads(_):
    from trainer.storage.remote import RemoteLocation

    before(RemoteLocation, "upload", lambda *_: time.sleep(1000))


def report_held(step):
    """How many values this rank keeps."""
    from trainer.training.loop import Loop
    from trainer.training.step import ForwardBackward

    loops, gradients = [], []
    before(Loop, "run", lambda loop, *_, **__: loops.append(loop))

    def own(tensor):
        sharded = tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)
        return max(sharded.numel(), 0 if hasattr(tensor, "to_local") else tensor.numel())

    def count_gradients(_, batch):
        """Between two passes of a step."""
        if batch.plan.is_last:
            whole = (p.grad for p in loops[0]._parameters.values() if p.grad is not None)
            gradients.append(sum(g.numel() for g in whole if not hasattr(g, "to_local")))

    def report():
        (loop,) = loops
        zero = getattr(getattr(loop._engine, "_engine", None), "optimizer", None)
        offloads = {"optimizer": ("cpu_offload", "offload_optimizer"), "weights": ("offload_param",)}
        held = {
            "weights": sum(map(own, loop._denoiser.parameters())),
            "optimizer": sum(own(state["exp_avg"]) for state in loop._optimizer.state.values()),
            "whole_gradients": gradients[-1],
            "offloaded": [what for what, names in offloads.items() if any(getattr(zero, n, False) for n in names)],
        }
        print("held", json.dumps(held), flush=True)

    before(ForwardBackward, "_loss", count_gradients)
    at_step(step + 1, report)


def report_loading(_):
    """The most memory of its own that this rank gains while it loads the denoiser. Mapped files are not its own."""
    from trainer.training import loop

    samples = []
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: else malloc keeps a varying part of what is freed

    def sample(*_, **__):
        samples.append(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024)

    before(loop.Loop, "__init__", sample)
    before(loop.activity.Phase, "advance", lambda *_: samples and sample())
    before(loop.Loop, "run", lambda *_, **__: print("loading took", max(samples) - samples[0], flush=True))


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


def straggle(milliseconds):
    from trainer.training import step as backprop

    before(backprop, "compute_loss", lambda *_: time.sleep(milliseconds / 1000))


def report_variables(step):
    at_step(
        step, lambda: print("variables", json.dumps({k: v for k, v in os.environ.items() if k.startswith("NCCL_")}))
    )


def hurry(seconds):
    from trainer.cluster import control_plane as control
    from trainer.cluster import rendezvous

    control._MIN_ARRIVAL_SECONDS, rendezvous._REMINDER_SECONDS = 2 * seconds, seconds


def show_gpus(number):
    import torch

    torch.cuda.device_count = lambda: number


def override(setting):
    import trainer

    load_config = trainer.load_config
    trainer.load_config = lambda file, overrides: load_config(file, [*overrides, setting])


def other_seed(seed):
    override(f"seed={seed}")


def other_output(number):
    override(f"output_dir=memory://run-{number}")


def other_peft(version):
    found = metadata.version
    metadata.version = lambda name: str(version) if name == "peft" else found(name)


def plant_error():
    raise ZeroDivisionError("planted")


def sleep_for_ever():
    time.sleep(1e6)


def strike_in(place, action, number):
    """`<action>_in_<place>`: at the batch, step or save of that number. `slow` takes it as seconds, at the first."""
    import torch.distributed

    from trainer import activity, export
    from trainer.checkpoint import saving
    from trainer.families.base import Family
    from trainer.families.loading.files import ModelFiles
    from trainer.sampling import generator as painter
    from trainer.training import step as backprop

    owner, name = {
        "encoding": (Family, "encode_images"),
        "downloading": (ModelFiles, "fetch"),
        "compiling": (backprop.ForwardBackward, "_warm_up"),
        "training": (backprop, "compute_loss"),
        "saving": (saving.Saver, "_own_parts"),
        "exporting": (export, "export_lora"),
        "sampling": (painter, "_show_life"),
    }[place]
    act = {
        "kill": lambda: send(signal.SIGKILL),
        "terminate": lambda: send(signal.SIGTERM),
        "freeze": lambda: send(signal.SIGSTOP),
        "raise": plant_error,
        "sleep": sleep_for_ever,
        "slow": lambda: time.sleep(number),
    }[action]
    calls = itertools.count(1)

    def intercept(*arguments):
        assert place != "encoding" or not torch.distributed.is_initialized(), "a process group exists too early"
        now = arguments[2].plan.step if place == "training" else next(calls)
        if now == (1 if action == "slow" else number):
            time.sleep(1)  # for a heartbeat from here
            print(f"fault strikes while {activity.current().name}", flush=True)
            act()

    before(owner, name, intercept)


def run(arguments):
    for fault in os.environ.get("FAULT", "").split():
        name, rank, number = fault.split(":")
        if rank == os.environ.get("RANK", "0"):
            action, _, place = name.partition("_in_")
            globals()[name](int(number)) if name in globals() else strike_in(place, action, int(number))
    sys.argv[1:] = arguments  # as in a process that was not forked
    *earlier, last = (list(words) for is_and, words in itertools.groupby(arguments, AND.__eq__) if not is_and)
    for command in earlier:
        try:
            main(command)
        except SystemExit as end:
            if end.code:
                raise
    main(last)


def run_forked(arguments, environment, folder, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    run(arguments)


if __name__ == "__main__":
    run(["run", *sys.argv[1:]])
