"""Replacing the attention of a stock layer, whose projections, norms and rotations stay as they are.

diffusers has no public way to add a back end. Its processors hand their `_parallel_config` to `dispatch_attention_fn`,
so ours goes there. A `TorchFunctionMode` would need no private name, but cannot be compiled.
"""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes the query, key and value, each (batch, tokens, heads, width), and a mask that is (batch, 1, 1, tokens)."""


def self_attention_layers(model: nn.Module) -> list[nn.Module]:
    """The layers in which tokens attend to each other, joint ones included."""
    layers = (module for module in model.modules() if hasattr(module, "processor"))
    return [layer for layer in layers if not getattr(layer, "is_cross_attention", False)]


def replace_attention(layer: Any, attend: Attend) -> None:
    vars(inspect.getmodule(layer.processor))["dispatch_attention_fn"] = _dispatch
    layer.processor._parallel_config = attend


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The stock `Attend`."""
    return dispatch_attention_fn(query, key, value, mask)


def _dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    parallel_config: Any = None,
    **more: Any,
) -> Tensor:
    if callable(parallel_config):
        return parallel_config(query, key, value, attn_mask)
    return dispatch_attention_fn(query, key, value, attn_mask, parallel_config=parallel_config, **more)
