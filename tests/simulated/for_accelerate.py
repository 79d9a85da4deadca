"""Accelerate knows its devices by name. This has it treat ours as it does CUDA."""

import os

import torch
from accelerate.state import DistributedType, PartialState

from tests.simulated import NAME


def install():
    choose_backend = PartialState._prepare_backend  # it has no way to register a device

    def prepare_backend(state, cpu=False, *args):
        if cpu or "LOCAL_RANK" not in os.environ:
            return choose_backend(state, cpu, *args)
        return torch.distributed.get_default_backend_for_device(NAME), DistributedType.MULTI_GPU

    def set_device(state):
        state.device = torch.device("cpu") if state._cpu else torch.device(NAME, state.local_process_index)

    PartialState._prepare_backend, PartialState.set_device = prepare_backend, set_device
