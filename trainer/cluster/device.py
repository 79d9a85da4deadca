"""The only place that turns a rank into a device."""

import logging

import torch

from trainer.base import devices
from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cluster.topology import Topology
from trainer.config.schema import TrainConfig
from trainer.config.schema.values import Precision
from trainer.diagnosis.gpus import why_none_is_seen, why_unusable

log = logging.getLogger(__name__)

_ASKING_FOR_CPU = "To run on the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."


def claim_device(topology: Topology, *, may_use_cpu: bool) -> torch.device:
    """Start this rank's GPU, or take the CPU if the host has none. A broken GPU is an error, unless `may_use_cpu`."""
    if not (visible := devices.accelerator_count()):
        problem = why_none_is_seen() if topology.local_rank == 0 else None
        if problem and not may_use_cpu:
            raise UsageError(f"The GPUs of {topology.host} cannot be used. {_ASKING_FOR_CPU} {problem}")
    elif (index := topology.gpu_index(visible)) >= visible:
        raise UsageError(
            f"Rank {topology.rank} needs GPU {index} of {topology.host}, which shows only {count(visible, 'GPU')}. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there, or start fewer ranks."
        )
    elif not (problem := why_unusable(device := devices.accelerator(index))):
        return device
    elif not may_use_cpu:
        raise UsageError(f"GPU {index} of {topology.host} cannot be used. {_ASKING_FOR_CPU} {problem}")
    else:
        devices.hide_accelerators()
    if problem:
        log.warning("Running on the CPU, since the GPUs of %s cannot be used. %s", topology.host, problem)
    return devices.CPU


def precision_on(train: TrainConfig, device: torch.device) -> Precision:
    return train.precision_on(gpu=devices.is_accelerator(device), has_bf16=devices.has_bf16(device))
