"""`sample.parallel`: the ways in which several ranks generate one sample."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trainer.base.devices import is_accelerator
from trainer.base.errors import UsageError
from trainer.base.text import size
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config
from trainer.families import Family
from trainer.parallel.context import can_split, split_tokens
from trainer.parallel.group import Group
from trainer.parallel.links import Links
from trainer.parallel.pipefusion import Schedule, Stage
from trainer.parallel.ring import split_in_ring
from trainer.sampling.generator import ImageGenerator
from trainer.sampling.jobs import Job
from trainer.sampling.schedulers import create_scheduler

log = logging.getLogger(__name__)

_FEWEST_PATCHES = 4


def check_splitting(config: Config, family: Family, jobs: list[Job], control: ControlPlane) -> None:
    kind, denoiser_class = config.sample.parallel, family.files.class_of(family.denoiser)
    if kind == "pipefusion":
        _check_pipefusion(config, family, control.size)
    elif kind == "prompts":
        return
    elif not can_split(denoiser_class):
        raise UsageError(f"sample.parallel is {kind}, but it cannot split a {denoiser_class.__name__}. Use prompts.")
    elif len(family.networks) > 1 or (kind == "ring" and any(job.references for job in jobs)):
        raise UsageError(f"sample.parallel is {kind}, which cannot split references. Use prompts.")
    elif kind == "ring" and not is_accelerator(control.device):
        raise UsageError("sample.parallel is ring, which has kernels only for GPUs. Use ulysses.")


@contextmanager
def splitting(config: Config, family: Family, generator: ImageGenerator, group: Group) -> Iterator[None]:
    """Connect the ranks, and have the generator split what it loads inside the block. Every rank calls this."""
    sample, links = config.sample, None
    if sample.parallel == "pipefusion":
        layout, links = family.stages, Links(group) if group.mesh.context > 1 else None
        schedule = Schedule(sample.patches or max(group.mesh.context, _FEWEST_PATCHES), sample.warmup_steps)

        def keep_own_stage(denoiser: Any) -> None:
            assert layout
            Stage(denoiser, layout, schedule, lambda: generator.scheduler.sigmas, links)

        generator.split = keep_own_stage
    elif sample.parallel == "ring" and group.mesh.context > 1:
        generator.split = partial(split_in_ring, group=group)
    elif ranks := group.context:
        generator.split = partial(split_tokens, ranks=ranks)
    yield
    if links and group.control.is_rank0:
        log.info("The first stage sent %s to the second", size(links.bytes_sent))


def _check_pipefusion(config: Config, family: Family, ranks: int) -> None:
    problem = "sample.parallel is pipefusion"
    if not family.stages:
        raise UsageError(f"{problem}, which is for FLUX.1 without references or a ControlNet. Use prompts or ulysses.")
    scheduler = create_scheduler(config.sample, family)
    if type(scheduler).__name__ != "FlowMatchEulerDiscreteScheduler" or scheduler.config.stochastic_sampling:
        raise UsageError(f"{problem}, which updates each patch alone and so needs the deterministic Euler scheduler.")
    if ranks > (blocks := len(family.repeated_blocks(family.components.on_meta_device(family.denoiser)))):
        raise UsageError(f"{problem}, but this model's {blocks} blocks are too few for {ranks} ranks.")
