"""Token routing (TREAD, Krause et al. 2025): in training, some of the image's tokens skip the middle blocks.

Each of those blocks takes its tokens out of the whole sequence and puts them back. That equals one route round them
all, and leaves no state between blocks for gradient checkpointing or sharding to upset.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.base.errors import UsageError
from trainer.config.schema import TrainConfig
from trainer.families import Family
from trainer.families.base import ByToken
from trainer.families.flow import token_count, with_references
from trainer.families.inputs import Inputs, Rows


def draw_route(latent: Sequence[int], share: float, random: np.random.Generator) -> Rows:
    """The input `route`: the tokens that enter the blocks. A micro-batch has one, as it has one set of positions."""
    order = random.random(tokens := token_count(latent[1:])).argsort(kind="stable")
    return {"kept": torch.from_numpy(np.sort(order[: math.ceil(tokens * (1 - share))]))}


def check_token_routing(train: TrainConfig, family: Family) -> None:
    if train.token_routing:
        TokenRouter(train, family, family.components.on_meta_device(family.denoiser))


class TokenRouter:
    """Only passes with gradients are routed, so validation and samples see the whole model."""

    def __init__(self, train: TrainConfig, family: Family, denoiser: nn.Module) -> None:
        if not family.routing:
            raise UsageError(f"train.token_routing is for SD3, FLUX, Z-Image, Qwen-Image and Wan, not {family.name}.")
        self._layout, (first, last) = family.routing, train.token_routing_margins
        self._blocks = [block for name in self._layout.blocks for block in getattr(denoiser, name)]
        self.routed = range(first - len(self._blocks), -last)
        """The numbers of the routed blocks, counted back from the model's last, which is -1."""
        if not self.routed:
            raise UsageError(
                f"train.token_routing_margins leaves none of the model's {len(self._blocks)} blocks to route round."
            )

    def attach(self) -> None:
        """Call it after compiling, which then sees only the shorter sequences."""
        for block in (self._blocks[number] for number in self.routed):
            block.forward = self.around(block)

    def follow(self, noisy: Tensor, inputs: Inputs) -> None:
        """Take a micro-batch's route, for its forward and backward pass. References and text are never routed."""
        kept = inputs["route"]["kept"]
        own, *references = (token_count(latents.shape[2:]) for latents in with_references(noisy, inputs))

        @cache
        def positions(length: int) -> Tensor:
            start = length - own - sum(references) if self._layout.is_text_first else 0
            every = torch.arange(length, device=kept.device)
            return torch.cat([every[:start], kept + start, every[start + own :]])

        self._positions = positions

    def around(self, block: nn.Module) -> Callable[..., Any]:
        return partial(self._run, block.forward, list(inspect.signature(type(block).forward).parameters)[1:])

    def _run(self, forward: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        fewer = {own.name: self._select(given[own.name], own) for own in self._layout.arguments if own.name in given}
        whole = given[names[0]]
        output = forward(**given | fewer | {names[0]: whole.index_select(1, kept := self._positions(whole.shape[1]))})
        *text, image = output if isinstance(output, tuple) else (output,)
        image = whole.to(image.dtype).index_copy(1, kept, image)
        return (*text, image) if text else image

    def _select(self, value: Any, argument: ByToken) -> Any:
        if isinstance(value, tuple):
            count = argument.items or len(value)
            return (*(self._select(item, argument) for item in value[:count]), *value[count:])
        if value is None or argument.ndim not in (None, value.ndim):
            return value
        return value.index_select(argument.dim, self._positions(value.shape[argument.dim]))
