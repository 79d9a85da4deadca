"""PipeFusion (Fang et al. 2024): each rank holds some of the blocks, and patches of the image flow through them.

A patch attends to the keys and values of the others, which are a step old for those that come after it. The text goes
along with every patch, so the result does not depend on the number of ranks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.devices import is_accelerator, record_event
from trainer.base.errors import RunError
from trainer.parallel.context import replace_attention, self_attention_layers, stock_attention
from trainer.parallel.group import Group, connecting

_TEST_VALUES = 1 << 20


class StageLayout(NamedTuple):
    """How a denoiser divides into stages, by the names of its modules. Its `forward` takes FLUX.1's arguments."""

    entry: tuple[str, ...]
    """The modules that only the first stage runs."""
    blocks: tuple[str, ...]
    """The lists of blocks, in order. Each block returns the text's state and the image's."""
    exit: tuple[str, ...]
    """The modules that only the last stage runs."""


class PatchPass(NamedTuple):
    """One pass of a patch through all stages."""

    step: int
    patch: slice
    """The patch's tokens, among those of the whole image."""

    def overlaps(self, patch: slice) -> bool:
        return bool(self.patch.start < patch.stop and patch.start < self.patch.stop)


class PatchSchedule(NamedTuple):
    patches: int
    warmup_steps: int
    """The number of first steps in which the whole image is one patch, so that no key or value is stale."""

    def passes(self, steps: int, tokens: int) -> list[PatchPass]:
        patch_count = min(self.patches, tokens)
        edges = [tokens * number // patch_count for number in range(patch_count + 1)]
        passes = []
        for step in range(steps):
            if step < self.warmup_steps:
                passes.append(PatchPass(step, slice(0, tokens)))
            else:
                passes += [PatchPass(step, slice(start, end)) for start, end in pairwise(edges)]
        return passes


class Stage:
    """One rank's blocks, which stand in for the whole denoiser in the stock pipeline.

    The pipeline's first call runs all the steps, since they overlap. Each call then returns its step's velocity.
    """

    def __init__(
        self,
        denoiser: Any,
        layout: StageLayout,
        schedule: PatchSchedule,
        sigmas: Callable[[], Tensor],
        links: "RingLinks | None",
    ) -> None:
        """Drop the other ranks' blocks from the denoiser, and replace its `forward`.

        `sigmas` gives the Euler scheduler's noise levels, once it has set them. A single rank has no `links`.
        """
        rank = links.rank if links else 0
        stages = links.size if links else 1
        self._schedule = schedule
        self._sigmas = sigmas
        self._links = links
        self._is_first = rank == 0
        self._is_last = rank == stages - 1
        self._width = denoiser.inner_dim

        blocks = [block for name in layout.blocks for block in getattr(denoiser, name)]
        start = len(blocks) * rank // stages
        end = len(blocks) * (rank + 1) // stages
        my_blocks = blocks[start:end]
        for name in layout.blocks:
            setattr(denoiser, name, nn.ModuleList(block for block in getattr(denoiser, name) if block in my_blocks))
        if not self._is_first:
            for name in layout.entry:
                setattr(denoiser, name, _PassThrough())
        if not self._is_last:
            for name in layout.exit:
                setattr(denoiser, name, _PassThrough())
        my_blocks[-1].register_forward_hook(self._keep_text_state)

        self._caches = []
        for layer in self_attention_layers(denoiser):
            cache = _KeyValueCache()
            replace_attention(layer, cache.attend)
            self._caches.append(cache)

        self._velocities: list[Tensor] = []
        self._stock_forward = denoiser.forward
        denoiser.forward = self._next_velocity

    def _next_velocity(self, **arguments: Any) -> tuple[Tensor]:
        if not self._velocities:
            self._velocities = list(self._denoise(arguments))
        return (self._velocities.pop(0),)

    def _denoise(self, arguments: dict[str, Any]) -> Tensor:
        """The velocities of all steps, as (steps, batch, tokens, channels). On all ranks but the first, they are 0."""
        latents = arguments["hidden_states"].clone()
        sigmas = self._sigmas()
        steps = len(sigmas) - 1
        velocities = latents.new_zeros(steps, *latents.shape)
        passes = self._schedule.passes(steps, tokens=latents.shape[1])
        with activity.phase("running its PipeFusion stage", len(passes), uses_step_timeout=True):
            if self._is_first:
                self._lead(passes, latents, velocities, sigmas, arguments)
            else:
                self._follow(passes, sigmas, arguments)
            if self._links:
                self._links.flush()
        for cache in self._caches:
            cache.clear()
        return velocities

    def _lead(
        self, passes: list[PatchPass], latents: Tensor, velocities: Tensor, sigmas: Tensor, arguments: dict[str, Any]
    ) -> None:
        """Be the first stage: start each pass as soon as the pass before it over the same tokens has come back."""
        under_way: deque[PatchPass] = deque()

        def finish_passes_over(tokens: slice) -> None:
            while any(earlier.overlaps(tokens) for earlier in under_way):
                step, patch = under_way.popleft()
                if self._links:
                    transfer = self._links.start_receiving(latents[:, patch].shape, latents.dtype)
                    velocities[step, :, patch] = self._links.receive(transfer)
                # An Euler step as the scheduler computes it, since its own `step` moves on with every call.
                change = (sigmas[step + 1] - sigmas[step]) * velocities[step, :, patch]
                latents[:, patch] = latents[:, patch].float() + change

        for step, patch in passes:
            finish_passes_over(patch)
            output = self._run(latents[:, patch], arguments["encoder_hidden_states"], sigmas[step], patch, arguments)
            if not self._links:
                velocities[step, :, patch] = output
            under_way.append(PatchPass(step, patch))
        finish_passes_over(slice(0, latents.shape[1]))

    def _follow(self, passes: list[PatchPass], sigmas: Tensor, arguments: dict[str, Any]) -> None:
        """Be a later stage: run each pass on the state that the stage before has sent."""
        text = arguments["encoder_hidden_states"]
        text_tokens = text.shape[1]
        for (step, patch), state in zip(passes, self._incoming_states(passes, text), strict=True):
            self._run(state[:, text_tokens:], state[:, :text_tokens], sigmas[step], patch, arguments)

    def _incoming_states(self, passes: list[PatchPass], text: Tensor) -> Iterator[Tensor]:
        """The text's and the patch's state for each pass, in one tensor.

        The next pass's state arrives while this one is computed, unless it depends on this one's result.
        """
        links = self._links
        assert links

        def start_receiving(patch: slice) -> Transfer:
            tokens = text.shape[1] + patch.stop - patch.start
            return links.start_receiving((len(text), tokens, self._width), text.dtype)

        prefetched = None
        for current, following in zip(passes, [*passes[1:], None], strict=True):
            state = links.receive(prefetched or start_receiving(current.patch))
            prefetched = None
            if following and not following.overlaps(current.patch):
                prefetched = start_receiving(following.patch)
            yield state

    def _run(self, image: Tensor, text: Tensor, sigma: Tensor, patch: slice, arguments: dict[str, Any]) -> Tensor:
        """Run this stage's blocks on one patch, and send the result on to the next rank."""
        for cache in self._caches:
            cache.patch = patch
        patch_arguments = {
            "hidden_states": image,
            "encoder_hidden_states": text,
            "img_ids": arguments["img_ids"][patch],
            "timestep": (sigma * 1000).expand(len(image)).to(image.dtype) / 1000,  # rounded as the pipeline rounds it
        }
        (output,) = self._stock_forward(**(arguments | patch_arguments))
        if self._links:
            state = output if self._is_last else torch.cat([self._text_state, output], dim=1)
            # At most one pass for each patch is under way, so any older message has arrived.
            self._links.send(state, most_pending=self._schedule.patches)
        activity.current().advance()
        return output

    def _keep_text_state(self, _block: nn.Module, _args: tuple, output: tuple[Tensor, Tensor]) -> None:
        """Keep the text's state after this stage's last block, since the denoiser returns only the image's."""
        self._text_state = output[0]


class _KeyValueCache:
    """One attention layer's latest keys and values, for the text and then the whole image."""

    def __init__(self) -> None:
        self.patch = slice(0)
        """The image's tokens in the current pass."""
        self._stored: Tensor | None = None  # (2, batch, tokens, heads, width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        fresh = torch.stack([key, value])
        if self._stored is None:  # the first pass has the whole image
            self._stored = fresh
        else:
            text_tokens = key.shape[1] - (self.patch.stop - self.patch.start)
            self._stored[:, :, :text_tokens] = fresh[:, :, :text_tokens]
            stored_image = self._stored[:, :, text_tokens:]
            stored_image[:, :, self.patch] = fresh[:, :, text_tokens:]
        return stock_attention(query, self._stored[0], self._stored[1], mask)

    def clear(self) -> None:
        self._stored = None


class _PassThrough(nn.Module):
    """Stands in for a module that another stage runs."""

    def forward(self, state: Tensor, *_: object) -> Tensor:
        return state


class Transfer(NamedTuple):
    """A send or a receive that has been started."""

    tensor: Tensor
    work: dist.Work


class RingLinks:
    """This rank's link from the rank before it, and to the one after it. The last rank sends to the first.

    The watchdog gets the counts of the messages, so that it can name a link that has gone down.
    """

    def __init__(self, group: Group) -> None:
        """Every rank calls this. Each link is tried once, before any weights are loaded."""
        self._control = group.control
        self.rank = self._control.rank
        self.size = self._control.size
        self.bytes_sent = 0
        self._previous_rank = (self.rank - 1) % self.size
        self._next_rank = (self.rank + 1) % self.size
        self._pending_sends: deque[Transfer] = deque()
        self._counts = self._control.watch_transfers()
        with connecting(self._control):
            # NCCL runs a group's transfers in order, so two ranks that sent to each other in one could deadlock.
            self._groups_by_sender = [group.pair(sender, (sender + 1) % self.size) for sender in range(self.size)]
        # One link at a time, since NCCL connects at the first transfer and blocks until the peer makes its own.
        for sender in range(self.size):
            self._try_link(sender)
        self.bytes_sent = 0

    def send(self, tensor: Tensor, *, most_pending: int) -> None:
        """Start sending to the next rank, and wait until no more than `most_pending` sends are unfinished."""
        tensor = tensor.contiguous()
        work = dist.isend(tensor, self._next_rank, self._groups_by_sender[self.rank])
        assert work
        self._pending_sends.append(Transfer(tensor, work))
        self._counts.sent += 1
        self.bytes_sent += tensor.nbytes
        self.flush(most_pending)

    def flush(self, most_pending: int = 0) -> None:
        while len(self._pending_sends) > most_pending:
            self._wait(self._pending_sends.popleft())

    def start_receiving(self, shape: tuple[int, ...], dtype: torch.dtype) -> Transfer:
        tensor = torch.empty(shape, dtype=dtype, device=self._control.device)
        work = dist.irecv(tensor, self._previous_rank, self._groups_by_sender[self._previous_rank])
        assert work
        return Transfer(tensor, work)

    def receive(self, transfer: Transfer) -> Tensor:
        self._wait(transfer)
        self._counts.received += 1
        return transfer.tensor

    def _wait(self, transfer: Transfer) -> None:
        """Wait on the host, so that the heartbeats tell this rank's own work from its wait for another rank."""
        self._await_stream()
        with activity.waiting():
            transfer.work.wait()
            self._await_stream()

    def _await_stream(self) -> None:
        device = self._control.device
        if is_accelerator(device):
            record_event(device).synchronize()  # not the whole device, which has other transfers under way

    def _try_link(self, sender: int) -> None:
        control = self._control
        receiver = (sender + 1) % self.size
        with activity.phase(f"trying the link from rank {sender} to rank {receiver}", uses_step_timeout=True):
            values = torch.arange(_TEST_VALUES, dtype=torch.float32, device=control.device) + sender
            if self.rank == sender:
                self.send(values, most_pending=0)
            if self.rank == receiver:
                received = self.receive(self.start_receiving(values.shape, values.dtype))
                if not received.equal(values):
                    raise RunError(
                        f"Data from rank {control.members[sender]} arrived damaged. Check the network and GPUs."
                    )
            control.barrier()
