"""Counting a model's FLOPs, by the usual convention: two for each multiply-add that the gradient needs."""

from typing import Any

from torch import Tensor
from torch.nn import functional


def count_flops(function: object, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of one call, forward and backward. Each factor that needs a gradient costs the product again."""
    if function in (functional.linear, functional.conv2d, functional.conv3d):
        factors, inner = args[:2], args[1][0].numel()
    elif function in (Tensor.addmm, Tensor.addmm_):
        factors, inner = args[1:3], args[1].shape[1]
    elif function is functional.scaled_dot_product_attention:
        query, key, value = (*args, *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))[:3]
        for_scores = query.requires_grad or key.requires_grad
        products = 2 + query.requires_grad + key.requires_grad + for_scores + value.requires_grad
        return int(2 * query.numel() * key.shape[-2] * products)
    else:
        return 0
    return int(2 * result.numel() * inner * (1 + sum(factor.requires_grad for factor in factors)))
