"""The activations that a forward pass saves for the backward pass, block by block, traced on the meta device."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.base.devices import autocast_covers
from trainer.config import Config
from trainer.config.schema import LossConfig
from trainer.data.buckets import GEOMETRY
from trainer.families.base import Family
from trainer.families.inputs import DTYPES, Inputs, Sizes, map_tensors
from trainer.memory.autoencoder import decoding_bytes
from trainer.methods.lora.adapters import AdapterRanks, choose_adapters
from trainer.methods.lora.files import initial_lora, training_lora
from trainer.methods.lora.projections import fuse_projections
from trainer.model.flops import count_flops
from trainer.model.meta_model import build_meta_model, count_weights
from trainer.model.quantisation import frozen_layers
from trainer.model.token_routing import TokenRouter, draw_route
from trainer.objectives import Batch, Objective, create_objective
from trainer.parallel.memory import WeightCounts

_AUTOCAST_OPS = (
    *(functional.linear, functional.conv2d, functional.conv3d),
    *(functional.scaled_dot_product_attention, torch.matmul),
)
_GPU_FP32_OPS: list[object] = [functional.layer_norm, functional.group_norm, functional.softmax, Tensor.pow]
_GPU_FP32_OPS += [functional.rms_norm] * autocast_covers("rms_norm")
_EXCHANGE_FACTOR = 1.1  # context parallelism keeps the attention's output twice, by heads and by tokens
_Storages = weakref.WeakSet[torch.UntypedStorage]


@dataclass
class Segment:
    """A block, or the code between two. Sizes are in bytes for one sample, except from `casts` on."""

    block: int | None = None
    """The block's number among those that gradient checkpointing can recompute, or None between blocks."""
    inputs: int = 0
    kept: int = 0
    largest: int = 0
    casts: int = 0
    """The bytes of autocast's copies of trained weights, which do not depend on the batch size."""
    trained_weights: int = 0
    flops: int = 0
    """Those of the matmuls, convolutions and attention, forward and backward, without any recomputing."""

    def split(self, ranks: int) -> "Segment":
        """On one of that many ranks that share the sample."""
        share = _EXCHANGE_FACTOR / ranks if ranks > 1 else 1
        return replace(self, inputs=self.inputs // ranks, kept=int(self.kept * share), largest=self.largest // ranks)


@dataclass(frozen=True)
class Trace:
    precision: str
    counts: WeightCounts
    layers_by_block: list[list[int]]
    """For each block, the number of weights in each layer that can be quantised or offloaded."""
    text_encoder_bytes: int
    """The bytes of frozen text encoders that stay on the device to encode captions in each step."""
    segments: list[Segment]
    decoding_bytes: int
    """The VAE's peak while it decodes one of the run's samples, or 0 if the run generates none."""
    context_degrees: list[int]
    training_adapter_bytes: int = 0
    """The bytes of `model.training_adapter`, which every rank holds whole."""
    has_other_expert: bool = False
    """Whether samples need a second denoiser of the same shapes."""

    @property
    def frozen_by_block(self) -> list[int]:
        return [sum(layers) for layers in self.layers_by_block]


def trace_for_gpu(config: Config, family: Family, sizes: Sizes) -> Trace:
    """Trace a run that has loaded nothing yet. This reads the LoRA files that its config names."""
    adapter_ranks = choose_adapters(config, family, initial_lora(config, family))
    trace = trace_pass(config, family, adapter_ranks, family.latent.shapes(sizes)["mean"], sizes, on_gpu=True)
    weights = sum(matrix.numel() for adapter in training_lora(config, family).values() for matrix in adapter)
    return replace(trace, training_adapter_bytes=weights * DTYPES[trace.precision].itemsize)


def trace_pass(
    config: Config, family: Family, adapter_ranks: AdapterRanks, latent: tuple[int, ...], sizes: Sizes, *, on_gpu: bool
) -> Trace:
    """Trace one sample of a bucket of these `sizes`, whose latent has the shape `latent`."""
    precision = config.train.precision_on(gpu=on_gpu)
    dtype, networks = DTYPES[precision], build_meta_model(config, family, adapter_ranks)
    # A plug-in's loss may branch on values, which meta tensors do not have.
    objective = create_objective(config.model_copy(update={"loss": LossConfig()}), family)
    batch = dummy_batch(objective, family, (1, *latent), sizes, dtype)
    for parameter in networks.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    fuse_projections(networks, dtype)
    denoiser, tracer = networks.denoiser, _Tracer(dtype, on_gpu)
    kinds = set(family.repeated_blocks(denoiser))
    blocks = [block for _, block in denoiser.named_modules(remove_duplicate=False) if block in kinds][::-1]
    if share := config.train.token_routing:  # by number, since the blocks of a meta model share their modules
        router, route = TokenRouter(config.train, family, denoiser), draw_route(latent, share, np.random.default_rng(0))
        router.follow(batch.clean["latent"], batch.inputs | {"route": map_tensors(route, lambda kept: kept.to("meta"))})
        tracer.routes = {len(blocks) + number: router.around for number in router.routed}
    for network in networks.backbones:
        network.enable_gradient_checkpointing(tracer.run_block)
    with tracer, torch.autograd.graph.saved_tensors_hooks(tracer.keep, lambda _: torch.empty(0)):
        tracer.weights |= {parameter.untyped_storage() for parameter in networks.parameters()}
        objective.loss(networks, batch)
    encodes_in_step = not (config.cache.captions or networks.text_encoders)
    return Trace(
        precision,
        counts=WeightCounts.of(networks, networks.blocks),
        layers_by_block=[[layer.weight.numel() for layer in frozen_layers(block)] for block in blocks],
        text_encoder_bytes=family.text.weight_bytes(config.cache) if family.text and encodes_in_step else 0,
        segments=tracer.segments,
        decoding_bytes=decoding_bytes(config, family, precision) if config.sample.every else 0,
        context_degrees=family.context_degrees,
        has_other_expert=family.other_expert is not None,
    )


def dummy_batch(
    objective: Objective, family: Family, latents: tuple[int, ...], sizes: Sizes, dtype: torch.dtype
) -> Batch:
    """A batch on the meta device, whose latents have the shape `latents`."""
    batch_size, _, *grid = latents
    timesteps = objective.timesteps(torch.full((batch_size,), 0.5), grid)
    with torch.device("meta"):
        return Batch(
            clean={"latent": torch.empty(latents)},
            noise={"latent": torch.empty(latents)},
            masks={"latent": torch.empty(batch_size, 1, *grid)},
            timesteps=timesteps.to("meta"),
            inputs=dummy_inputs(family, sizes, dtype, batch_size),
        )


def dummy_inputs(family: Family, sizes: Sizes, dtype: torch.dtype, batch_size: int = 1) -> Inputs:
    """Uninitialised inputs for `predict`, with the longest captions."""
    inputs = {"view": {"geometry": torch.zeros(batch_size, len(GEOMETRY))}}
    for kind in family.conditions:
        entry = {name: torch.empty(shape, dtype=dtype) for name, shape in kind.shapes(sizes).items()}
        inputs[kind.name] = kind.collate([entry] * batch_size)
    return inputs


class _Tracer(TorchFunctionMode):
    """Counts saved tensors. It also emulates autocast and fused attention, which do not support meta tensors."""

    def __init__(self, dtype: torch.dtype, on_gpu: bool) -> None:
        self.dtype, self.on_gpu, self.segments = dtype, on_gpu, [Segment()]
        self.weights, self._casts, self._kept, self._inputs = _Storages(), _Storages(), _Storages(), _Storages()
        self.routes: dict[int, Callable[[nn.Module], Callable[..., Any]]] = {}
        """What wraps the routed blocks, by their numbers."""
        self._repeats: dict[object, list[tuple[Segment, Any]]] = {}

    def keep(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) in self._casts:
            self.segments[-1].casts += _unseen_bytes(tensor, self._kept)
        elif storage not in self.weights:
            self.segments[-1].kept += _unseen_bytes(tensor, self._kept)

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        tensors, number = list(_tensors_in(inputs)), len(self.segments) // 2
        own = Segment(number, inputs=sum(_unseen_bytes(tensor, self._inputs) for tensor in tensors))
        route, signature = self.routes.get(number), ((t.shape, t.dtype, t.requires_grad) for t in tensors)
        earlier = self._repeats.setdefault((block, route, *signature), [])
        # Tracing is slow, and a third block of a kind keeps what the second did. The first also keeps what all share.
        if len(earlier) > 1:
            like, outputs = earlier[-1]
            self.segments.append(replace(like, block=number))
            outputs = outputs.clone() if isinstance(outputs, Tensor) else outputs
        else:
            own.trained_weights = count_weights(block, trained_only=True)
            self.segments.append(own)
            earlier.append((own, outputs := (route(block) if route else block)(*inputs)))
        self.segments.append(Segment())
        return outputs

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_fp32 = self.on_gpu and function in _GPU_FP32_OPS
        if function in _AUTOCAST_OPS or in_fp32:
            dtype = torch.float32 if in_fp32 else self.dtype
            args = tuple(self._cast(value, dtype) for value in args)
            kwargs = {name: self._cast(value, dtype) for name, value in kwargs.items()}
        if function is functional.scaled_dot_product_attention:
            result = _Attention.apply(*args[:3], *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))
        else:
            result = function(*args, **kwargs)
        self.segments[-1].flops += count_flops(function, args, kwargs, result)
        if isinstance(result, Tensor) and (storage := result.untyped_storage()) not in self.weights:
            if function is torch.cat and isinstance(args[0][0], nn.Parameter):
                self.weights.add(storage)
            elif function is Tensor.to and isinstance(args[0], nn.Parameter):
                self._casts.add(storage)
            elif storage not in self._casts:
                self.segments[-1].largest = max(self.segments[-1].largest, storage.nbytes())
        return result

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype):
            return value
        cast = value.to(dtype)
        if value.untyped_storage() in self.weights:
            self._casts.add(cast.untyped_storage())
        return cast


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        context.save_for_backward(query, key, value, output)
        return output


def _unseen_bytes(tensor: Tensor, seen: _Storages) -> int:
    """The bytes of the tensor's storage, or 0 if `seen` has counted them already."""
    if (storage := tensor.untyped_storage()) in seen:
        return 0
    seen.add(storage)
    return storage.nbytes()


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value
