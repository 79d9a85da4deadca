"""The faults and probes of tests/faults.py that concern the device. All but the first need the simulated one."""

import json
from contextlib import contextmanager

from tests.simulated import trace
from trainer.base import activity


def old_driver(seams, strike):
    """CUDA 13's wheels on a driver that is too old for them: torch counts the card, and cannot start it."""
    import torch

    def fail(_):
        strike()
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    cuda = torch.device("cuda")
    seams.set(torch.version, "cuda", "13.0")
    seams.set(torch.accelerator, "current_accelerator", lambda check_available=False: None if check_available else cuda)
    seams.set(torch.accelerator, "empty_cache", lambda: None)  # as it is until CUDA has started
    seams.set(torch.cuda, "device_count", lambda: 2)
    seams.set(torch.cuda, "get_device_properties", fail)
    seams.set_internal("start device", fail)


def report_step(seams, strike):
    """What step 2 asks of the device."""
    asked = {}

    def note(kind, detail):
        if activity.current().name == activity.TRAINING and activity.current().done == 1:
            asked.setdefault(kind, []).append(detail)

    def report(phase):
        if phase.name == activity.TRAINING and phase.done == 2 and asked:
            strike()
            print("step", json.dumps(asked), flush=True)
            asked.clear()

    seams.enter_context(trace.listening(note))
    seams.on_progress(report)


def report_peaks(seams, strike):
    """The peak bytes of the set-up and the steps together, and of the phases that use the VAE."""
    import torch

    def report(name):
        strike()
        print("peak", json.dumps({name: torch.accelerator.max_memory_allocated()}), flush=True)

    @contextmanager
    def measuring(name):
        torch.accelerator.reset_peak_memory_stats()
        yield
        report(name)

    seams.around_phase(lambda name: measuring(name) if name in ("encoding images", "sampling") else None)
    seams.on_phase("preparing the optimizer", torch.accelerator.reset_peak_memory_stats)
    seams.on_progress(
        lambda phase: phase.name == activity.TRAINING and phase.done == phase.total and report(phase.name)
    )


def report_update_threads(seams, strike):
    import torch

    seams.wrap(
        torch.Tensor, "lerp_", lambda lerp, *a: strike() or print("threads", torch.get_num_threads()) or lerp(*a)
    )


def no_room_for_captions(seams, strike):
    def free_bytes(measure, *args):
        return strike() or 0 if activity.current().name == "encoding captions" else measure(*args)

    seams.wrap_internal("free memory", free_bytes)


def leave_text_on_host(seams, strike):
    def leave(_, batch):
        strike()
        batch.inputs["text"]["sequence"] = batch.inputs["text"]["sequence"].cpu()

    seams.on_batch(leave)


def use_host_generator(seams, strike):
    import torch

    seams.wrap(
        torch, "randint", lambda draw, *a, generator, **k: strike() or draw(*a, generator=torch.Generator(), **k)
    )


def forget_host_group(seams, strike):
    import torch

    seams.wrap(torch.distributed, "all_reduce", lambda reduce, *a, group=None, **k: strike() or reduce(*a, **k))


def read_each_loss(seams, strike):
    def read(compute, *_):
        strike()
        (losses := compute()).sum().item()
        return losses

    seams.around_loss(read)


def forget_to_wait(seams, strike):
    import torch

    seams.set(torch.Stream, "wait_stream", lambda *_: strike())


def forget_record_stream(seams, strike):
    import torch

    seams.set(torch.Tensor, "record_stream", lambda *_: strike())
