"""Context parallelism: several ranks share one sample, each with a part of its tokens.

In Ulysses (Jacobs et al. 2023), an all-to-all before attention trades some tokens of all heads for all tokens of some
heads, and a second one trades them back. diffusers says where a model's tokens can be split and joined. The exchanges
are made here, since its own cannot train on lengths that do not divide. Ring attention is diffusers' own.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from trainer.base.errors import UsageError
from trainer.parallel.group import Group

# The names of a denoiser's arguments in diffusers.
_IMAGE = "hidden_states"
_TEXT = "encoder_hidden_states"
_TEXT_MASK = "encoder_hidden_states_mask"

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes the query, key and value, each (batch, tokens, heads, width), and a mask that is (batch, 1, 1, tokens)."""


def can_split(denoiser_class: Any) -> bool:
    """Whether diffusers knows where to split the tokens of this class of denoiser."""
    return bool(_split_points(denoiser_class))


def split_tokens(denoiser: Any, ranks: dist.ProcessGroup) -> None:
    """Apply Ulysses. Every forward pass is then a collective of these ranks, with equal inputs and equal outputs.

    A rank's gradient is its tokens' part times the number of ranks, so the ranks' mean is the whole gradient.
    """
    ulysses = _Ulysses(ranks)
    if _TEXT_MASK in inspect.signature(denoiser.forward).parameters:
        denoiser.register_forward_pre_hook(ulysses.pad_text, with_kwargs=True)
    for path, cuts in _split_points(denoiser).items():
        for module in _modules_at(denoiser, path):
            if not isinstance(cuts, Mapping):
                module.register_forward_hook(ulysses.join_output)
            elif any(cut.split_output for cut in cuts.values()):
                module.register_forward_hook(partial(ulysses.split_outputs, cuts))
            else:
                argument_names = list(inspect.signature(module.forward).parameters)
                module.register_forward_pre_hook(partial(ulysses.split_inputs, cuts, argument_names), with_kwargs=True)
    for layer in self_attention_layers(denoiser):
        replace_attention(layer, ulysses.attend)


def split_in_ring(denoiser: Any, group: Group) -> None:
    """Apply ring attention, for sampling. The keys and values go round the ranks, so any number of heads works."""
    control = group.control
    ring = ContextParallelConfig(ring_degree=group.mesh.context, ring_anything=True)  # lengths need not divide
    parallel_config = ParallelConfig(context_parallel_config=ring)
    sizes = dict(zip(ring.mesh_dim_names, ring.mesh_shape, strict=True))
    parallel_config.setup(control.rank, control.size, control.device, mesh=group.device_mesh(**sizes))
    denoiser.set_attention_backend("_native_cudnn")  # the default does not give the log-sum-exp that ring needs

    def already_resolved(_: object) -> Any:
        denoiser._parallel_config = parallel_config
        return parallel_config

    denoiser._resolve_parallel_config = already_resolved  # diffusers' own takes the device from the global rank
    denoiser.enable_parallelism(config=parallel_config)


def _split_points(denoiser: Any) -> dict[str, Any]:
    """For the path of a module, its inputs or outputs to split. A value that is no mapping means an output to join."""
    return denoiser._cp_plan or {}  # diffusers has no public way to ask


def _modules_at(denoiser: Any, path: str) -> list[nn.Module]:
    """The module at a path, or each module of a list for a path such as `blocks.*`."""
    if path.endswith(".*"):
        return list(denoiser.get_submodule(path.removesuffix(".*")))
    return [denoiser.get_submodule(path)]


class _Ulysses:
    """The hooks that give this rank its part of the tokens, and the attention that exchanges the parts."""

    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self._ranks = ranks
        self._size = ranks.size()
        self._rank = ranks.rank()
        self._token_counts = {_IMAGE: 0, _TEXT: 0}
        """The whole lengths of what is split in the current pass."""

    def pad_text(self, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Add masked tokens to a caption that has fewer tokens than there are ranks, so that every rank gets one."""
        text = kwargs[_TEXT]
        missing = self._size - text.shape[1]
        if missing <= 0:
            return args, kwargs
        mask = kwargs.get(_TEXT_MASK)
        if mask is None:
            mask = text.new_ones(text.shape[:2], dtype=torch.bool)
        padded_text = nn.functional.pad(text, (0, 0, 0, missing))
        padded_mask = nn.functional.pad(mask, (0, missing))
        return args, kwargs | {_TEXT: padded_text, _TEXT_MASK: padded_mask}

    def split_inputs(
        self,
        cuts: Mapping[str, Any],
        argument_names: list[str],
        _module: nn.Module,
        args: tuple,
        kwargs: dict[str, Any],
    ) -> tuple[tuple, dict[str, Any]]:
        arguments = dict(zip(argument_names, args, strict=False)) | kwargs
        for name, cut in cuts.items():
            whole = arguments.get(name)
            if whole is not None and whole.ndim > 1:  # Wan's timestep may be one for all tokens
                if name in self._token_counts:
                    self._token_counts[name] = whole.shape[1]
                arguments[name] = self._my_part(whole, cut)
        split_args = tuple(arguments[name] for name in argument_names[: len(args)])
        split_kwargs = {name: arguments[name] for name in kwargs}
        return split_args, split_kwargs

    def split_outputs(
        self, cuts: Mapping[int, Any], _module: nn.Module, _args: tuple, outputs: Sequence[Tensor]
    ) -> tuple:
        return tuple(self._my_part(output, cuts[number]) for number, output in enumerate(outputs))

    def join_output(self, _module: nn.Module, _args: tuple, output: Tensor) -> Tensor:
        image_tokens = self._divide(self._token_counts[_IMAGE])
        return self._trade([output] * self._size, dim=1, lengths=image_tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attend over the tokens of all ranks, in this rank's heads. Returns this rank's tokens, in all heads.

        The joined tokens alternate between the ranks' text and image. That does not matter, since their rotations and
        masks travel with them.
        """
        image_tokens = self._divide(self._token_counts[_IMAGE])
        text_tokens = self._divide(self._token_counts[_TEXT])
        tokens = [image + text for image, text in zip(image_tokens, text_tokens, strict=True)]
        heads = self._divide(query.shape[2])

        stacked = torch.stack([query.to(value.dtype), key.to(value.dtype), value])  # (3, batch, tokens, heads, width)
        query, key, value = self._trade(stacked.split(heads, dim=3), dim=2, lengths=tokens).unbind()
        if mask is not None:
            mask = self._trade([mask.to(value.dtype)] * self._size, dim=3, lengths=tokens).to(mask.dtype)
        output = stock_attention(query, key, value, mask)
        return self._trade(output.split(tokens, dim=1), dim=2, lengths=heads)

    def _divide(self, total: int) -> list[int]:
        """Each rank's share of a number. The first ranks get the remainder: 7 on three ranks is [3, 2, 2]."""
        return [(total + self._size - 1 - rank) // self._size for rank in range(self._size)]

    def _my_part(self, whole: Tensor, cut: Any) -> Tensor:
        dim = cut.split_dim - cut.expected_dims  # from the end, since positions come with and without a batch axis
        length = whole.shape[dim]
        if length < self._size:
            raise UsageError(f"{self._size} ranks cannot share {length} tokens. Use fewer ranks, or larger samples.")
        return whole.split(self._divide(length), dim)[self._rank].clone()  # a view would keep the whole alive

    def _trade(self, outgoing: Sequence[Tensor], dim: int, lengths: list[int]) -> Tensor:
        """Send a tensor to each rank, and join those that come back, which have these lengths in `dim`."""
        my_shape = outgoing[self._rank].shape
        incoming_shapes = [(*my_shape[:dim], length, *my_shape[dim + 1 :]) for length in lengths]
        sent_sizes = [part.numel() for part in outgoing]
        received_sizes = [math.prod(shape) for shape in incoming_shapes]

        sent = torch.cat([part.flatten() for part in outgoing])
        received = _AllToAll.apply(sent, sent_sizes, received_sizes, self._ranks)
        del sent  # before the parts are joined, which takes as much memory again
        parts = received.split(received_sizes)
        return torch.cat([part.view(shape) for part, shape in zip(parts, incoming_shapes, strict=True)], dim)


class _AllToAll(torch.autograd.Function):
    """An all-to-all of a flat tensor, whose gradient takes the same way back."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, sent_sizes: list[int], received_sizes: list[int], ranks: dist.ProcessGroup
    ) -> Tensor:
        context.sent_sizes = sent_sizes
        context.received_sizes = received_sizes
        context.ranks = ranks
        return _all_to_all(values, sent_sizes, received_sizes, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        returned = _all_to_all(gradient.contiguous(), context.received_sizes, context.sent_sizes, context.ranks)
        return returned, None, None, None


def _all_to_all(values: Tensor, sent_sizes: list[int], received_sizes: list[int], ranks: dist.ProcessGroup) -> Tensor:
    received = values.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, values, received_sizes, sent_sizes, group=ranks)
    return received


def self_attention_layers(model: nn.Module) -> list[nn.Module]:
    """The layers in which tokens attend to each other, joint ones for text and image included."""
    layers = [module for module in model.modules() if hasattr(module, "processor")]
    return [layer for layer in layers if not getattr(layer, "is_cross_attention", False)]


def replace_attention(layer: Any, attend: Attend) -> None:
    """Have a stock layer call `attend`. Its projections, norms and rotations stay as they are.

    diffusers has no public way to add a back end. Its processors hand their `_parallel_config` to
    `dispatch_attention_fn`, so `attend` goes there. A `TorchFunctionMode` would need no private name, but cannot be
    compiled.
    """
    vars(inspect.getmodule(layer.processor))["dispatch_attention_fn"] = _dispatch_attention
    layer.processor._parallel_config = attend


def stock_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The `Attend` that a layer has when nothing replaces it."""
    return dispatch_attention_fn(query, key, value, mask)


def _dispatch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    parallel_config: Any = None,
    **options: Any,
) -> Tensor:
    if callable(parallel_config):
        return parallel_config(query, key, value, attn_mask)
    return dispatch_attention_fn(query, key, value, attn_mask, parallel_config=parallel_config, **options)
