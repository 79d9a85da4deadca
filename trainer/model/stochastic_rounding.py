"""AdamW on weights and moments in bf16, with stochastic rounding (Zamirai et al. 2021).

Rounded to the nearest, most updates would vanish, being far below a 256th of their weight.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

CHUNK_WEIGHTS = 1 << 24
"""About how many weights are widened to fp32 and updated at a time."""
WORKING_BYTES_PER_WEIGHT = 24
"""The temporary memory that each weight of a chunk needs during its update."""

_DROPPED_BITS = 16


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round fp32 to bf16 without bias. Values that bf16 holds exactly do not change."""
    bits = torch.randint(1 << _DROPPED_BITS, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return bits.add_(values.view(torch.int32)).bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32).bfloat16()


class RoundingAdamW(torch.optim.Optimizer):
    """Widens a chunk at a time for torch's fused kernel. Its state has AdamW's names, so either resumes the other."""

    # The engine sets these before each step, as torch's GradScaler does for a fused optimizer.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], seed: int, **adam: Any) -> None:
        super().__init__(groups, adam | {"fused": True, "roundings": 0})
        self._seed = seed

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for number, group in enumerate(self.param_groups):
            # The random numbers are the same on every rank and after a resume, since checkpoints keep this count.
            group["roundings"] += 1
            seed = np.random.SeedSequence((self._seed, number, group["roundings"])).generate_state(1, np.uint64)
            generator = torch.Generator(group["params"][0].device).manual_seed(int(seed[0]))
            with_gradients = [parameter for parameter in group["params"] if parameter.grad is not None]
            for chunk in _chunks(with_gradients):
                self._update(chunk, group, generator)

    def _update(self, chunk: Sequence[nn.Parameter], group: dict[str, Any], generator: torch.Generator) -> None:
        states = [self._state_of(parameter) for parameter in chunk]
        means = [state["exp_avg"] for state in states]
        squares = [state["exp_avg_sq"] for state in states]
        step = states[0]["step"]

        wide_weights = _joined_in_fp32(chunk)
        wide_means = _joined_in_fp32(means)
        wide_squares = _joined_in_fp32(squares)
        adamw(
            params=[wide_weights],
            grads=[_joined_in_fp32([parameter.grad for parameter in chunk])],
            exp_avgs=[wide_means],
            exp_avg_sqs=[wide_squares],
            max_exp_avg_sqs=[],
            state_steps=[step],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            fused=group["fused"],
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
        )
        _round_into(chunk, wide_weights, generator)
        _round_into(means, wide_means, generator)
        _round_into(squares, wide_squares, generator)
        for state in states[1:]:
            state["step"].copy_(step)

    def _state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        if not self.state[parameter]:
            self.state[parameter] = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": torch.zeros((), device=parameter.device),
            }
        return self.state[parameter]


def _joined_in_fp32(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).float()


def _round_into(tensors: Sequence[Tensor], joined: Tensor, generator: torch.Generator) -> None:
    """Undo `_joined_in_fp32`: round the values, and write them back into the tensors."""
    pieces = round_stochastically(joined, generator).split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))


def _chunks(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    chunk = []
    weights = 0
    for parameter in parameters:
        chunk.append(parameter)
        weights += parameter.numel()
        if weights >= CHUNK_WEIGHTS:
            yield chunk
            chunk = []
            weights = 0
    if chunk:
        yield chunk
