"""Fused attention, which keeps no matrix of scores. torch would give a device of its own only the unfused form."""

import torch

_aten = torch.library.Library("aten", "IMPL")


def install():
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _aten.impl("scaled_dot_product_attention", _attend, key)


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    can_fuse = query.ndim == 4 and key.shape == value.shape and not (dropout_p or enable_gqa)
    if can_fuse and torch.backends.cuda.flash_sdp_enabled():
        inputs = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*inputs, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    unfused = torch.ops.aten._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
