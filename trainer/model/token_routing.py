"""Token routing (TREAD, Krause et al. 2025): in training, some of the image's tokens skip the middle blocks.

Each of those blocks takes its tokens out of the whole sequence and puts them back. That equals one route round them
all, and leaves no state between blocks for gradient checkpointing or sharding to upset.

Text and references are never routed. The route is drawn from the seed, the step and the micro-batch, so a resume is
exact. The weights keep their meaning, so an export needs nothing special.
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
from trainer.families.inputs import Inputs, Rows
from trainer.families.tokens import token_count, with_references


def draw_route(latent: Sequence[int], share: float, random: np.random.Generator) -> Rows:
    """Draw the tokens that enter the middle blocks, for a latent of that shape. `share` of the tokens skip them.

    All samples of a micro-batch take one route, since they also have one set of positions.
    """
    tokens = token_count(latent[1:])
    shuffled = random.random(tokens).argsort(kind="stable")
    kept = shuffled[: math.ceil(tokens * (1 - share))]
    return {"kept": torch.from_numpy(np.sort(kept))}


def check_token_routing(train: TrainConfig, family: Family) -> None:
    """Refuse `train.token_routing` for a model that cannot be routed, or margins that leave no block to skip."""
    if train.token_routing:
        TokenRouter(train, family, family.components.skeleton(family.denoiser))


class TokenRouter:
    """Sends tokens round the middle blocks in passes with gradients. Validation and samples see the whole model."""

    def __init__(self, train: TrainConfig, family: Family, denoiser: nn.Module) -> None:
        if not family.routing:
            raise UsageError(f"train.token_routing is for SD3, FLUX, Z-Image, Qwen-Image and Wan, not {family.name}.")
        self._layout = family.routing
        self._blocks = [block for name in self._layout.blocks for block in getattr(denoiser, name)]
        blocks_before, blocks_after = train.token_routing_margins
        self.routed = range(blocks_before - len(self._blocks), -blocks_after)
        """The numbers of the routed blocks, counted back from the model's last, which is -1."""
        if not self.routed:
            raise UsageError(
                f"train.token_routing_margins leaves none of the model's {len(self._blocks)} blocks to route round."
            )

    def attach(self) -> None:
        """Wrap the routed blocks. Call it after compiling, which then sees only the shorter sequences."""
        for number in self.routed:
            block = self._blocks[number]
            block.forward = self.around(block)

    def follow(self, latents: Tensor, inputs: Inputs) -> None:
        """Take a micro-batch's route, for its forward and backward pass. References and text are never routed."""
        kept = inputs["route"]["kept"]
        image_tokens, *reference_tokens = (token_count(part.shape[2:]) for part in with_references(latents, inputs))

        @cache
        def positions_in(length: int) -> Tensor:
            """The positions that enter a routed block, in a sequence of that many tokens."""
            text_tokens = length - image_tokens - sum(reference_tokens)
            start = text_tokens if self._layout.is_text_first else 0
            positions = torch.arange(length, device=kept.device)
            return torch.cat([positions[:start], kept + start, positions[start + image_tokens :]])

        self._positions_in = positions_in

    def around(self, block: nn.Module) -> Callable[..., Any]:
        """A replacement for the block's `forward`, which gives the block only the tokens on the route."""
        _self, *names = inspect.signature(type(block).forward).parameters
        return partial(self._run, block.forward, names)

    def _run(self, forward: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        for by_token in self._layout.arguments:
            if by_token.name in arguments:
                arguments[by_token.name] = self._select(arguments[by_token.name], by_token)
        all_tokens = arguments[names[0]]
        kept = self._positions_in(all_tokens.shape[1])
        arguments[names[0]] = all_tokens.index_select(1, kept)

        output = forward(**arguments)
        *text, image = output if isinstance(output, tuple) else (output,)
        image = all_tokens.to(image.dtype).index_copy(1, kept, image)
        return (*text, image) if text else image

    def _select(self, value: Any, by_token: ByToken) -> Any:
        """Keep the route's part of an argument that has a value for each token, such as the rotary embedding."""
        if isinstance(value, tuple):
            count = by_token.items or len(value)
            selected = [self._select(item, by_token) for item in value[:count]]
            return (*selected, *value[count:])
        if value is None or by_token.ndim not in (None, value.ndim):
            return value
        return value.index_select(by_token.dim, self._positions_in(value.shape[by_token.dim]))
