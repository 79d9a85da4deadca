"""Measuring how the gradient's size depends on the timestep, for `timesteps.sampling: importance`."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.base import activity
from trainer.model.networks import Networks
from trainer.training.batches import LoadedBatch
from trainer.training.order import BatchOrder, Order, share_of

if TYPE_CHECKING:
    from trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_BANDS = 8
_FEWEST_SAMPLES = 4
_MOST_SAMPLES = 32
_SHARE_OF_THE_RUN = 0.02  # that measuring may cost, beyond the fewest samples
_FP16_SCALE = 256  # in place of the run's first loss scale, which is meant to overflow


def fit_timestep_density(trainer: "Trainer") -> None:
    """Take the gradient of the same samples and noise in each band of the timesteps, and fit the loader's density."""
    engine = trainer.engine
    order = trainer.order
    density = trainer.loader.density
    run_samples = trainer.plan.steps * order.micro_batches_per_step * order.batch_size
    affordable_samples = _SHARE_OF_THE_RUN * run_samples / _BANDS
    samples = min(max(affordable_samples, _FEWEST_SAMPLES), _MOST_SAMPLES)
    rounds = math.ceil(samples / order.batch_size)
    micro_batches = [order.micro_batch(number) for number in range(rounds) for _ in range(_BANDS)]
    share = share_of(micro_batches, 0, order.batch_size, trainer.plan.mesh)
    loader = trainer.loader.in_order(_BandOrder(order), pad=trainer.loader.pad)
    scale = _FP16_SCALE / engine.loss_scale.value if engine.loss_scale.enabled else 1

    def summed_loss(batch: LoadedBatch) -> Tensor:
        share_of_mean, _ = trainer.forward(batch)
        return share_of_mean * (scale * batch.micro_batch.step_samples)

    squared_norms = torch.zeros(_BANDS, device=trainer.control.device)
    with activity.phase("measuring the gradient by timestep", len(share)) as phase:
        for batch in loader.stream(share):
            round_number, band = divmod(batch.micro_batch.first_slot // order.batch_size, _BANDS)
            if trainer.networks.has_dropout:
                torch.manual_seed(round_number)
            with _measuring_gradients(trainer.networks, squared_norms[band], engine.group.context):
                engine.dry_run(partial(summed_loss, batch))
            phase.advance()
        norms = engine.group.sum_over_samples(squared_norms).sqrt()
        density.fit(norms.cpu().double().numpy())

    by_band = np.repeat(density.bands, _BANDS).reshape(_BANDS, -1).mean(axis=1)
    shown = " ".join(f"{multiple:.2f}" for multiple in by_band)
    log.info("The timesteps are drawn at these multiples of their usual rate, from clean to noisy: %s", shown)


class _BandOrder(Order):
    """Each round has one micro-batch in each band of the timesteps, and all of a round have the same noise."""

    def __init__(self, order: BatchOrder) -> None:
        self.batch_size = order.batch_size
        self._order = order

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        micro_batch, row = divmod(slot, self.batch_size)
        round_number, band = divmod(micro_batch, _BANDS)
        uniform, noise = self._order.randomness(0, round_number * self.batch_size + row)
        return (band + uniform * 0.999) / _BANDS, noise  # just short of the band's end, which fp32 could round up to


@contextmanager
def _measuring_gradients(
    networks: Networks, squared_norm: Tensor, context_group: dist.ProcessGroup | None
) -> Iterator[None]:
    """Add the square of this rank's gradient to `squared_norm`, and pass zeros on to the strategy."""
    hooked: set[nn.Parameter] = set()

    def measure(gradient: Tensor) -> Tensor:
        whole = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if context_group:  # each of its ranks has the gradient of only some of the tokens
            dist.all_reduce(whole, group=context_group)
        squared_norm.add_(whole.square().sum())
        return torch.zeros_like(gradient)

    def hook_parameters(module: nn.Module, _: object) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in hooked:
                hooked.add(parameter)
                hooks.enter_context(parameter.register_hook(measure))

    with ExitStack() as hooks:
        # FSDP2 swaps a block's parameters for gathered ones just before its forward pass, so they are hooked then.
        for module in (networks, *networks.blocks):
            hooks.enter_context(module.register_forward_pre_hook(hook_parameters))
        yield
