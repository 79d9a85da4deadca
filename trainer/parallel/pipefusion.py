"""PipeFusion (Fang et al. 2024): each rank holds some of the blocks, and patches of the image flow through them.

A patch attends to the keys and values of the others, which are a step old for those that come after it. The text goes
along with every patch, so the result does not depend on the number of ranks.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.base import activity
from trainer.parallel.attention import attention, replace_attention, self_attention_layers
from trainer.parallel.links import Links, Transfer


class StageLayout(NamedTuple):
    """A denoiser's modules, by their names. Its `forward` takes FLUX.1's arguments."""

    entry: tuple[str, ...]
    """Those that only the first stage runs."""
    blocks: tuple[str, ...]
    """The lists of blocks, in order. Each block returns the text's state and the image's."""
    exit: tuple[str, ...]
    """Those that only the last stage runs."""


class Schedule(NamedTuple):
    patches: int
    warmup_steps: int

    def passes(self, steps: int, tokens: int) -> list[tuple[int, slice]]:
        """Each pass through the stages, as its step and its tokens."""
        patches = min(self.patches, tokens)
        cut = [slice(*ends) for ends in pairwise(tokens * number // patches for number in range(patches + 1))]
        whole = [slice(0, tokens)]
        return [(step, span) for step in range(steps) for span in (whole if step < self.warmup_steps else cut)]


class Stage:
    """One rank's blocks, which stand in for the whole denoiser in the stock pipeline.

    The pipeline's first call runs all the steps, since they overlap. Each call then returns its step's velocity.
    """

    def __init__(
        self, denoiser: Any, layout: StageLayout, schedule: Schedule, sigmas: Callable[[], Tensor], links: Links | None
    ) -> None:
        """Drops the other ranks' blocks. `sigmas` gives the Euler scheduler's noise levels, once it has set them."""
        rank, ranks = (links.rank, links.size) if links else (0, 1)
        self._schedule, self._sigmas, self._links = schedule, sigmas, links
        self._is_first, self._is_last, self._width = rank == 0, rank == ranks - 1, denoiser.inner_dim
        blocks = [block for name in layout.blocks for block in getattr(denoiser, name)]
        own = blocks[len(blocks) * rank // ranks : len(blocks) * (rank + 1) // ranks]
        for name in layout.blocks:
            setattr(denoiser, name, nn.ModuleList(block for block in getattr(denoiser, name) if block in own))
        for name in (*layout.entry * (not self._is_first), *layout.exit * (not self._is_last)):
            setattr(denoiser, name, _PassThrough())
        own[-1].register_forward_hook(self._keep_text)
        self._buffers = [_KeysAndValues() for _ in self_attention_layers(denoiser)]
        for layer, buffer in zip(self_attention_layers(denoiser), self._buffers, strict=True):
            replace_attention(layer, buffer.attend)
        self._velocities: list[Tensor] = []
        self._forward, denoiser.forward = denoiser.forward, self._next_velocity

    def _next_velocity(self, **arguments: Any) -> tuple[Tensor]:
        if not self._velocities:
            self._velocities = list(self._denoise(arguments))
        return (self._velocities.pop(0),)

    def _denoise(self, arguments: dict[str, Any]) -> Tensor:
        """(steps, batch, tokens, channels). Only the first rank learns them, and the others return zeros."""
        latents, sigmas = arguments["hidden_states"].clone(), self._sigmas()
        velocities = latents.new_zeros(len(sigmas) - 1, *latents.shape)
        passes = self._schedule.passes(len(velocities), latents.shape[1])
        with activity.phase("running its PipeFusion stage", len(passes), uses_step_timeout=True):
            if self._is_first:
                self._lead(passes, latents, velocities, sigmas, arguments)
            else:
                self._follow(passes, sigmas, arguments)
            if self._links:
                self._links.flush()
        for buffer in self._buffers:
            buffer.whole = None
        return velocities

    def _lead(
        self, passes: list[tuple[int, slice]], latents: Tensor, velocities: Tensor, sigmas: Tensor, arguments: Any
    ) -> None:
        """Start each pass, as soon as the one before it over the same tokens has come back."""
        under_way: list[tuple[int, slice]] = []

        def land(needed: slice) -> None:
            while any(_overlap(span, needed) for _, span in under_way):
                step, span = under_way.pop(0)
                if links := self._links:
                    velocities[step, :, span] = links.receive(
                        links.start_receiving(latents[:, span].shape, latents.dtype)
                    )
                # As the scheduler computes it, since its own `step` moves on with every call.
                latents[:, span] = (
                    latents[:, span].float() + (sigmas[step + 1] - sigmas[step]) * velocities[step, :, span]
                )

        for step, span in passes:
            land(span)
            output = self._run(latents[:, span], arguments["encoder_hidden_states"], sigmas[step], span, arguments)
            if not self._links:
                velocities[step, :, span] = output
            under_way.append((step, span))
        land(slice(0, latents.shape[1]))

    def _follow(self, passes: list[tuple[int, slice]], sigmas: Tensor, arguments: Any) -> None:
        text = arguments["encoder_hidden_states"]
        for (step, span), state in zip(passes, self._incoming([span for _, span in passes], text), strict=True):
            self._run(state[:, text.shape[1] :], state[:, : text.shape[1]], sigmas[step], span, arguments)

    def _incoming(self, spans: list[slice], text: Tensor) -> Iterator[Tensor]:
        """The states of the passes. The next one arrives while this one is computed, unless it follows from it."""
        links, ahead = self._links, None
        assert links

        def start(span: slice) -> Transfer:
            return links.start_receiving((len(text), text.shape[1] + span.stop - span.start, self._width), text.dtype)

        for span, following in zip(spans, [*spans[1:], None], strict=True):
            state = links.receive(ahead or start(span))
            ahead = start(following) if following and not _overlap(span, following) else None
            yield state

    def _run(self, image: Tensor, text: Tensor, sigma: Tensor, span: slice, arguments: dict[str, Any]) -> Tensor:
        for buffer in self._buffers:
            buffer.span = span
        timestep = (sigma * 1000).expand(len(image)).to(image.dtype) / 1000  # rounded as the pipeline rounds it
        own = {"hidden_states": image, "encoder_hidden_states": text, "img_ids": arguments["img_ids"][span]}
        (output,) = self._forward(**arguments | own | {"timestep": timestep})
        if self._links:
            state = output if self._is_last else torch.cat([self._text, output], dim=1)
            # No more than that are under way, so an older one has arrived.
            self._links.send(state, most_pending=self._schedule.patches)
        activity.current().advance()
        return output

    def _keep_text(self, _: nn.Module, __: tuple, output: tuple[Tensor, Tensor]) -> None:
        self._text = output[0]


class _KeysAndValues:
    """One layer's keys and values, for the text and then the whole image."""

    whole: Tensor | None = None
    span = slice(0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        fresh = torch.stack([key, value])
        if self.whole is None:
            self.whole = fresh
        else:
            text = key.shape[1] - (self.span.stop - self.span.start)
            self.whole[:, :, :text] = fresh[:, :, :text]
            self.whole[:, :, text:][:, :, self.span] = fresh[:, :, text:]
        return attention(query, self.whole[0], self.whole[1], mask)


class _PassThrough(nn.Module):
    def forward(self, state: Tensor, *_: object) -> Tensor:
        return state


def _overlap(first: slice, second: slice) -> bool:
    return bool(first.start < second.stop and second.start < first.stop)
