"""DDP's arithmetic without its hooks, which a replayed CUDA graph would never call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.engines.base import ReplicatedEngine


class FlatEngine(ReplicatedEngine):
    """All gradients lie in one buffer that never moves, and one collective a step sums it."""

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(optimizer)
        sizes = [parameter.numel() for parameter in self._parameters]
        self._gradients = self._parameters[0].new_zeros(sum(sizes))
        for parameter, gradient in zip(self._parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = gradient.as_strided(parameter.shape, parameter.stride())

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        yield
        if last and self._control.size > 1:
            own = self._gradients.div_(self._mesh.dp_size)
            dist.all_reduce(summed := own.bfloat16() if self._sums_in_bf16 else own)
            own.copy_(summed)

    def clear_gradients(self) -> None:
        self._gradients.zero_()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return super()._norm([self._gradients])
