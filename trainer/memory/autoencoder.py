"""The peak memory of the VAE on one image or clip, with its weights, traced on the meta device."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import DTYPES, Sizes, frames_of, reference_sizes
from trainer.families.inputs.latents import VaeLatent
from trainer.model.sample_size import sample_frames, sample_size

_FRAMES_TRACED = 9  # a causal VAE works on four at a time, and its cache is full after two rounds


def encoding_bytes(config: Config, family: Family, sizes: Sizes) -> int:
    """For a batch of one, down to which preprocessing goes when memory runs out."""
    if not isinstance(latent := family.latent, VaeLatent):
        return 0
    largest = max(sizes["image"], *reference_sizes(sizes), (), key=math.prod)
    height, width = (min(side, config.cache.vae_tile or side) for side in largest)
    image, dtype = Image.new("RGB", (width, height)), DTYPES[config.cache.vae_dtype]
    batch: list[Any] = [[image] * min(frames_of(sizes), _FRAMES_TRACED)] if family.clips else [image]
    return _peak_bytes(family, dtype, lambda vae: latent.encode(vae, batch)) + _untraced_bytes(sizes, dtype)


def decoding_bytes(config: Config, family: Family, precision: str) -> int:
    """For one image of the size that `sample` asks for."""
    if not isinstance(latent := family.latent, VaeLatent):
        return 0
    is_widened = precision == "fp16" and family.components.settings("vae").get("force_upcast")
    dtype = torch.float32 if is_widened else DTYPES[precision]
    sizes = {"image": sample_size(config, family), "frames": (sample_frames(config, family),)}
    traced = sizes | {"frames": (min(frames_of(sizes), _FRAMES_TRACED),)}
    latents = torch.empty(1, *latent.shapes(traced)["mean"], dtype=dtype, device="meta")
    return _peak_bytes(family, dtype, lambda vae: latent.decode(vae, latents)) + _untraced_bytes(sizes, dtype)


def _untraced_bytes(sizes: Sizes, dtype: torch.dtype) -> int:
    """A clip's further frames add only their pixels, twice while those are joined."""
    return 2 * max(frames_of(sizes) - _FRAMES_TRACED, 0) * 3 * math.prod(sizes["image"]) * dtype.itemsize


def _peak_bytes(family: Family, dtype: torch.dtype, work: Callable[[Any], object]) -> int:
    vae = family.components.on_meta_device("vae").eval()
    for parameter in vae.parameters():
        parameter.data = parameter.data.to(dtype)
    with torch.no_grad(), _LiveTensors() as live:
        live.count(*vae.parameters())
        work(vae)
    return live.peak


class _LiveTensors(TorchFunctionMode):
    def __init__(self) -> None:
        self._sizes, self.peak = weakref.WeakKeyDictionary[torch.UntypedStorage, int](), 0

    def count(self, *tensors: Tensor) -> None:
        self._sizes.update((tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in tensors)
        self.peak = max(self.peak, sum(self._sizes.values()))

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:  # fused on a GPU, but not on the meta device
            result = torch.empty_like(args[0] if args else kwargs["query"])
        else:
            result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_meta:
            self.count(result)
        return result
