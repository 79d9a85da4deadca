"""The strategies, each behind the few calls that the loop needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.cluster.control_plane import ControlPlane
from trainer.config.schema import ResolvedConfig
from trainer.parallel.engines.base import Engine
from trainer.parallel.engines.ddp import DdpEngine
from trainer.parallel.engines.flat import FlatEngine
from trainer.parallel.group import process_group
from trainer.parallel.mesh import Mesh

__all__ = ["Engine", "start_engine"]


@contextmanager
def start_engine(control: ControlPlane, config: ResolvedConfig, mesh: Mesh) -> Iterator[Engine]:
    """Create the process group. No rank may call this before the cache is complete."""
    strategy = config.distributed.strategy
    kind: type[Engine] = FlatEngine if config.train.cuda_graphs else DdpEngine
    if strategy == "fsdp2":
        from trainer.parallel.engines.fsdp import FsdpEngine

        kind = FsdpEngine
    elif strategy.startswith("zero"):
        from trainer.parallel.engines.zero import ZeroEngine

        kind = ZeroEngine
    # Under torchrun, Accelerate expects a group even of one.
    needs_group = control.size > 1 or strategy != "ddp" or "LOCAL_RANK" in os.environ
    with process_group(control, mesh, needed=needs_group) as group:
        engine = kind(config, group)
        try:
            yield engine
        finally:
            engine.close()
