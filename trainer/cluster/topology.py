"""This process's rank and host. The only place that turns a rank into a device."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from trainer.errors import UsageError
from trainer.text import count


@dataclass(frozen=True)
class Topology:
    rank: int
    world_size: int
    local_rank: int
    host: str

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        world_size = int(environment.get("WORLD_SIZE", 1))
        if world_size > 1:
            for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
                if name not in environment:
                    raise UsageError(
                        f"WORLD_SIZE is {world_size} but {name} is not set. "
                        "Start the job with `accelerate launch` or `torchrun`, or unset WORLD_SIZE."
                    )
        rank = int(environment["RANK"]) if world_size > 1 else 0
        return cls(rank, world_size, int(environment.get("LOCAL_RANK", 0)), socket.gethostname())

    def device(self, visible_gpus: int) -> torch.device:
        if visible_gpus == 0:
            return torch.device("cpu")
        if self.local_rank >= visible_gpus:
            raise UsageError(
                f"Rank {self.rank} needs GPU {self.local_rank} of {self.host}, which shows only "
                f"{count(visible_gpus, 'GPU')}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there, "
                "or start fewer ranks."
            )
        return torch.device("cuda", self.local_rank)

    def claim_device(self, *, use_cpu: bool) -> torch.device:
        device = self.device(0 if use_cpu else torch.cuda.device_count())
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device
