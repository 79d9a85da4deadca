"""Ulysses context parallelism (Jacobs et al. 2023): ranks share one sample, each with a part of its tokens.

Around attention, an all-to-all trades that for all the tokens of some heads. diffusers says where a model's tokens can
be split and joined. The exchanges are made here, since its own cannot train on lengths that do not divide.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.base.errors import UsageError
from trainer.parallel.attention import attention, replace_attention, self_attention_layers

_IMAGE, _TEXT, _TEXT_MASK = "hidden_states", "encoder_hidden_states", "encoder_hidden_states_mask"


def can_split(denoiser_class: Any) -> bool:
    return bool(_plan_of(denoiser_class))


def split_tokens(denoiser: Any, ranks: dist.ProcessGroup) -> None:
    """Make every forward pass a collective of these ranks, which must give it equal inputs and get equal outputs.

    A rank's gradient is then its tokens' part times the number of ranks, so the ranks' mean is the whole gradient.
    """
    tokens = _Tokens(ranks)
    if _TEXT_MASK in inspect.signature(denoiser.forward).parameters:
        denoiser.register_forward_pre_hook(tokens.pad_text, with_kwargs=True)
    for path, cuts in _plan_of(denoiser).items():
        each = denoiser.get_submodule(path.removesuffix(".*"))
        for module in each if path.endswith(".*") else [each]:
            if not isinstance(cuts, Mapping):
                module.register_forward_hook(tokens.join_output)
            elif any(cut.split_output for cut in cuts.values()):
                module.register_forward_hook(partial(tokens.split_outputs, cuts))
            else:
                names = list(inspect.signature(module.forward).parameters)
                module.register_forward_pre_hook(partial(tokens.split_inputs, cuts, names), with_kwargs=True)
    for layer in self_attention_layers(denoiser):
        replace_attention(layer, tokens.attend)


def _plan_of(denoiser: Any) -> dict[str, Any]:
    return denoiser._cp_plan or {}  # diffusers has no public way to ask


class _Tokens:
    """One rank's part of the tokens. The first ranks get one more where they do not divide."""

    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self._ranks, self._size, self._rank = ranks, ranks.size(), ranks.rank()
        self._lengths = {_IMAGE: 0, _TEXT: 0}
        """The whole lengths of what is split in the current pass."""

    def pad_text(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Give every rank a token of a caption that is not padded already."""
        text, mask = kwargs[_TEXT], kwargs.get(_TEXT_MASK)
        if (missing := self._size - text.shape[1]) <= 0:
            return args, kwargs
        mask = text.new_ones(text.shape[:2], dtype=torch.bool) if mask is None else mask
        pad = nn.functional.pad
        return args, kwargs | {_TEXT: pad(text, (0, 0, 0, missing)), _TEXT_MASK: pad(mask, (0, missing))}

    def split_inputs(
        self, cuts: Mapping[str, Any], names: list[str], _: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        given = dict(zip(names, args, strict=False)) | kwargs
        for name, cut in cuts.items():
            if given.get(name) is not None and given[name].ndim > 1:  # Wan's timestep may be one for all tokens
                if name in self._lengths:
                    self._lengths[name] = given[name].shape[1]
                given[name] = self._own_part(given[name], cut)
        return tuple(given[name] for name in names[: len(args)]), {name: given[name] for name in kwargs}

    def split_outputs(self, cuts: Mapping[int, Any], _: nn.Module, __: tuple, outputs: Sequence[Tensor]) -> tuple:
        return tuple(self._own_part(output, cuts[number]) for number, output in enumerate(outputs))

    def join_output(self, _: nn.Module, __: tuple, output: Tensor) -> Tensor:
        return self._join([output] * self._size, 1, self._shares(self._lengths[_IMAGE]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Rotations and masks travel with their tokens, so it does not matter that the ranks' parts are interleaved."""
        image, text = self._shares(self._lengths[_IMAGE]), self._shares(self._lengths[_TEXT])
        lengths, heads = [a + b for a, b in zip(image, text, strict=True)], self._shares(query.shape[2])
        together = torch.stack([query.to(value.dtype), key.to(value.dtype), value])
        query, key, value = self._join(together.split(heads, dim=3), 2, lengths).unbind()
        if mask is not None:
            mask = self._join([mask.to(value.dtype)] * self._size, 3, lengths).to(mask.dtype)
        return self._join(attention(query, key, value, mask).split(lengths, dim=1), 2, heads)

    def _shares(self, total: int) -> list[int]:
        return [(total + self._size - 1 - rank) // self._size for rank in range(self._size)]

    def _own_part(self, whole: Tensor, cut: Any) -> Tensor:
        dim = cut.split_dim - cut.expected_dims  # from the end, since positions come with and without a batch axis
        if (length := whole.shape[dim]) < self._size:
            raise UsageError(f"{self._size} ranks cannot share {length} tokens. Use fewer ranks, or larger samples.")
        return whole.split(self._shares(length), dim)[self._rank].clone()  # a view would keep the whole alive

    def _join(self, outgoing: Sequence[Tensor], dim: int, lengths: list[int]) -> Tensor:
        """Send a tensor to each rank, and join those that come back, which have these lengths in `dim`."""
        own = outgoing[self._rank].shape
        shapes = [(*own[:dim], length, *own[dim + 1 :]) for length in lengths]
        sent, received = [part.numel() for part in outgoing], [math.prod(shape) for shape in shapes]
        flat = _AllToAll.apply(torch.cat([part.flatten() for part in outgoing]), sent, received, self._ranks)
        return torch.cat([part.view(shape) for part, shape in zip(flat.split(received), shapes, strict=True)], dim)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, sent: list[int], received: list[int], ranks: dist.ProcessGroup) -> Tensor:
        context.reversed = received, sent, ranks
        return _exchange(values, sent, received, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient.contiguous(), *context.reversed), None, None, None


def _exchange(values: Tensor, sent: list[int], received: list[int], ranks: dist.ProcessGroup) -> Tensor:
    dist.all_to_all_single(incoming := values.new_empty(sum(received)), values, received, sent, group=ranks)
    return incoming
