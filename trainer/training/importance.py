"""Measuring how the gradient's size depends on the timestep, for `timesteps.sampling: importance`."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.base import activity
from trainer.cache.reader import VariantDraw
from trainer.model.networks import Networks
from trainer.parallel.engines import Engine
from trainer.training.data.batches import Batch, BatchLoader
from trainer.training.data.order import BatchOrder, MicroBatch, share_of

log = logging.getLogger(__name__)

_BANDS = 8
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_SHARE_OF_THE_RUN = 0.02  # that measuring may cost, beyond the fewest samples
_FP16_SCALE = 256  # in place of the run's first loss scale, which is meant to overflow


def learn_density(
    steps: int,
    order: BatchOrder,
    loader: BatchLoader,
    engine: Engine,
    networks: Networks,
    loss_of: Callable[[Batch], Tensor],
) -> None:
    """Fit the loader's density, from the same samples and noise in each band. Every rank calls this."""
    affordable = _SHARE_OF_THE_RUN * steps * order.micro_batches_per_step * order.batch_size / _BANDS
    rounds = math.ceil(min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES) / order.batch_size)
    batches = [order.micro_batch(number) for number in range(rounds) for _ in range(_BANDS)]
    share, group = share_of(batches, 0, order.batch_size, engine.group.mesh), engine.group
    squares = torch.zeros(_BANDS, device=group.control.device)
    scale = _FP16_SCALE / engine.loss_scale.value if engine.loss_scale.enabled else 1
    with activity.phase("measuring the gradient by timestep", len(share)) as phase:
        for batch in loader.in_order(_Bands(order), pad=loader.pad).stream(share):
            number = batch.plan.first_slot // order.batch_size
            if networks.has_dropout:
                torch.manual_seed(number // _BANDS)
            with _taking_gradients(networks, squares[number % _BANDS], group.context):
                engine.dry_run(partial(lambda own: loss_of(own) * (scale * own.plan.step_samples), batch))
            phase.advance()
        loader.density.fit(group.sum_over_samples(squares).sqrt().cpu().double().numpy())
    shown = " ".join(f"{part.mean():.2f}" for part in np.array_split(np.repeat(loader.density.bands, _BANDS), _BANDS))
    log.info("The timesteps are drawn at these multiples of their usual rate, from clean to noisy: %s", shown)


class _Bands:
    """Each micro-batch lies in one band, and those of one round have the same noise."""

    def __init__(self, order: BatchOrder) -> None:
        self._order, self.batch_size = order, order.batch_size

    def randomness(self, step: int, slot: int) -> tuple[float, np.random.Generator]:
        number, place = divmod(slot, self.batch_size)
        uniform, noise = self._order.randomness(0, number // _BANDS * self.batch_size + place)
        return (number % _BANDS + uniform * 0.999) / _BANDS, noise

    def variant_draws(self, plan: MicroBatch) -> list[VariantDraw]:
        return [VariantDraw(dropout=1)] * len(plan.samples)


@contextmanager
def _taking_gradients(networks: Networks, square: Tensor, context: dist.ProcessGroup | None) -> Iterator[None]:
    """Add this rank's squared gradient to `square`, and pass zeros on to the strategy."""
    hooked = set[nn.Parameter]()

    def take(gradient: Tensor) -> Tensor:
        whole = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if context:
            dist.all_reduce(whole, group=context)
        square.add_(whole.square().sum())
        return torch.zeros_like(gradient)

    def hook_parameters(module: nn.Module, _: object) -> None:
        """Only now, since FSDP2 has just put others in place of the sharded ones."""
        for parameter in (own for own in module.parameters() if own.requires_grad and own not in hooked):
            hooked.add(parameter)
            hooks.enter_context(parameter.register_hook(take))

    with ExitStack() as hooks:
        for unit in (networks, *networks.blocks):
            hooks.enter_context(unit.register_forward_pre_hook(hook_parameters))
        yield
