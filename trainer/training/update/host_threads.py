"""Threads for an update that runs on the host. Launchers export OMP_NUM_THREADS=1, which would leave it one."""

import os

import torch

from trainer.base.devices import is_accelerator
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config


def share_cores_for_update(optimizer: torch.optim.Optimizer, config: Config, control: ControlPlane) -> None:
    """Call it after the EMA has its hook, so that the EMA has the threads too."""
    is_on_host = config.distributed.offload in ("optimizer", "all") or config.ema.on_cpu
    if not (is_on_host and is_accelerator(control.device) and torch.get_num_threads() == 1):
        return
    # A scheduler may have bound this rank to its share already.
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // control.ranks_on_this_host)
    optimizer.register_step_pre_hook(lambda *_: torch.set_num_threads(max(cores, 1)))
    optimizer.register_step_post_hook(lambda *_: torch.set_num_threads(1))
