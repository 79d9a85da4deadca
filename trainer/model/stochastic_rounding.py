"""AdamW on weights and moments in bf16, with stochastic rounding (Zamirai et al. 2021).

Rounded to the nearest, most updates would vanish, being far below a 256th of their weight.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

WORKING_BYTES_PER_WEIGHT = 24
"""The temporary memory that each weight of a chunk needs during its update."""
CHUNK_WEIGHTS = 1 << 24

_MOMENTS = ("exp_avg", "exp_avg_sq")
_DROPPED_BITS = 16


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round fp32 to bf16 without bias. Values that bf16 holds exactly do not change."""
    bits = torch.randint(1 << _DROPPED_BITS, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return bits.add_(values.view(torch.int32)).bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32).bfloat16()


class RoundingAdamW(torch.optim.Optimizer):
    """Upcasts a chunk at a time for torch's fused kernel. Its state has AdamW's names, so either resumes the other."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], seed: int, **adam: Any) -> None:
        super().__init__(groups, adam | {"fused": True, "roundings": 0})
        self._seed = seed

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for number, group in enumerate(self.param_groups):
            # The same on every rank and after a resume, as checkpoints keep the count.
            group["roundings"] += 1
            seed = np.random.SeedSequence((self._seed, number, group["roundings"])).generate_state(1, np.uint64)
            generator = torch.Generator(group["params"][0].device).manual_seed(int(seed[0]))
            for chunk in _chunks([parameter for parameter in group["params"] if parameter.grad is not None]):
                self._update(chunk, group, generator)

    def _update(self, chunk: Sequence[nn.Parameter], group: dict[str, Any], generator: torch.Generator) -> None:
        for parameter in (parameter for parameter in chunk if not self.state[parameter]):
            self.state[parameter] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        first, second, steps = ([self.state[parameter][name] for parameter in chunk] for name in (*_MOMENTS, "step"))
        narrow: list[Sequence[Any]] = [chunk, [parameter.grad for parameter in chunk], first, second]
        weights, gradients, means, squares = (torch.cat([t.flatten() for t in tensors]).float() for tensors in narrow)
        adamw(
            *([weights], [gradients], [means], [squares], [], steps[:1]),
            **{name: group[name] for name in ("lr", "eps", "weight_decay", "fused")},
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
        )
        for tensors, wide in ((chunk, weights), (first, means), (second, squares)):
            pieces = round_stochastically(wide, generator).split([tensor.numel() for tensor in tensors])
            for tensor, piece in zip(tensors, pieces, strict=True):
                tensor.copy_(piece.view(tensor.shape))
        for step in steps[1:]:
            step.copy_(steps[0])


def _chunks(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    chunk, weights = [], 0
    for parameter in parameters:
        chunk.append(parameter)
        if (weights := weights + parameter.numel()) >= CHUNK_WEIGHTS or parameter is parameters[-1]:
            yield chunk
            chunk, weights = [], 0
