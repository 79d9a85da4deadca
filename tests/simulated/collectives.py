"""The device's collective backend. gloo carries it, but like NCCL it serves only the device: torch refuses the rest.

A collective runs on the caller's stream, and has ended when the call returns. Only sends and receives stay pending.
"""

import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # the only way to a `Work` whose result is ours
from torch.distributed import distributed_c10d as c10d

from tests.simulated import NAME, trace
from tests.simulated.launching import Launch

_IN_PAIRS = ("send", "recv_")
_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)

_operators = torch.library.Library("c10d", "IMPL")


def install():
    warnings.filterwarnings("ignore", "Warning only once for all operators")  # of the overriding below
    dist.Backend.default_device_backend_map[NAME] = f"{NAME}:gloo"
    dist.ProcessGroupGloo._Options.__deepcopy__ = _copy_options
    dist.Backend.backend_capability["gloo"].append(NAME)  # as it has CUDA
    c10d._new_process_group_helper = partial(_create_group, c10d._new_process_group_helper)
    for name in (*_COLLECTIVES, *_IN_PAIRS):
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _operators.impl(name, partial(_run, name), key, allow_override=True)


def _copy_options(options, _):
    """Splitting a group copies its options, which gloo's cannot do."""
    copy = dist.ProcessGroupGloo._Options()
    copy._devices, copy._timeout, copy._threads = options._devices, options._timeout, options._threads
    return copy


def _create_group(create, *args, **kwargs):
    """torch gives a group no default backend if it was named with its device, and then counts no collectives."""
    group, store = create(*args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        group._set_default_backend(group.BackendType.GLOO)
    return group, store


def _run(name, /, *args):
    trace.announce(trace.COLLECTIVE, name)
    operator, launch = getattr(torch.ops.c10d, name).default, Launch(f"c10d::{name}")
    lowered = [
        _on_host(value) if argument.name == "process_group" else launch.lower(value, writes=value is args[0])
        for argument, value in zip(operator._schema.arguments, args, strict=False)
    ]
    result = operator(*lowered)
    if name in _IN_PAIRS:
        return result
    has_outputs = isinstance(result, tuple)
    dist.Work.unbox(result[1] if has_outputs else result).wait()
    (future := torch.futures.Future()).set_result(args[0])
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if has_outputs else work


def _on_host(boxed):
    """A group with the same gloo connections, which takes host tensors. A group's backends have only private names."""
    group = dist.ProcessGroup.unbox(boxed)
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(torch.device("cpu"), twin.BackendType.GLOO, group._get_backend(torch.device(NAME)))
    return twin.boxed()
