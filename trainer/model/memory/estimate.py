"""The peak memory of a step's tensors on one device, uncompiled."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.config.schema import TrainConfig
from trainer.families.inputs import DTYPES
from trainer.model.activation_checkpointing import is_among
from trainer.model.memory.tracing import Segment, Trace
from trainer.model.quantisation import bytes_on_device
from trainer.model.stochastic_rounding import CHUNK_WEIGHTS, WORKING_BYTES_PER_WEIGHT
from trainer.parallel.mesh import Mesh

USABLE_SHARE = 0.9
"""The share of free memory that tensors can use. The rest goes to fragmentation and the libraries' workspaces."""

_STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16, "schedulefree": 8}
_TEMPORARIES = 2  # of a block's largest tensor, which its backward pass needs beside what was kept
_CHECKPOINTING = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Footprint:
    precision: str
    trained_weights: int
    checkpointing: float
    """The share of blocks that gradient checkpointing recomputes."""
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """Activations, and all other temporary memory at the peak."""
    peak_bytes: int


def estimate_footprint(trace: Trace, config: Config, mesh: Mesh, budget: float) -> Footprint:
    """A step's memory. `gradient_checkpointing: auto` takes the least checkpointing that fits in `budget` bytes."""
    asked = config.train.gradient_checkpointing
    for share in _CHECKPOINTING if asked == "auto" else [float(asked)]:
        if (footprint := _footprint(trace, config, mesh, share)).peak_bytes <= budget:
            break
    return footprint


def _footprint(trace: Trace, config: Config, mesh: Mesh, checkpointing: float) -> Footprint:
    train, dtype, shares = config.train, DTYPES[trace.precision], mesh.shares(config.distributed)
    trained_size = dtype.itemsize if train.stochastic_rounding else 4
    frozen = (trace.weights - trace.trained_weights - sum(trace.frozen_by_block)) * dtype.itemsize
    weights = frozen + bytes_on_device(trace.frozen_by_block, train, dtype) + trace.trained_weights * trained_size
    gradients = int(trace.trained_weights * trained_size * shares.gradients)
    # Without accumulation, gradients take the place of the activations that they come from.
    no_accumulation = mesh.size == 1 and train.global_batch_size in (None, train.batch_size) and not train.cuda_graphs
    working = _backward_peak(trace.segments, train, checkpointing, trained_size if no_accumulation else 0)
    if shares.weights < 1:  # the block in use, and the next
        working += 2 * trace.largest_block * (dtype.itemsize + trained_size * (config.method == "full"))
    if train.quantise != "none" or train.offload_blocks:
        working += trace.largest_layer * dtype.itemsize
    if train.stochastic_rounding:
        updating = min(CHUNK_WEIGHTS + trace.largest_layer, trace.weights) * WORKING_BYTES_PER_WEIGHT
        working = working + updating if train.cuda_graphs else max(working, updating)  # graphs keep their memory
    optimizer = int(trace.trained_weights * state_bytes_on_device(config) * shares.optimizer)
    parts = int(weights * shares.weights) + trace.text_encoder_bytes, gradients, optimizer, working
    return Footprint(trace.precision, trace.trained_weights, checkpointing, *parts, peak_bytes=sum(parts))


def state_bytes_per_weight(config: Config) -> int:
    return _STATE_BYTES[config.optimizer.name] + 4 * (config.ema.decay is not None)


def state_bytes_on_device(config: Config) -> int:
    """The bytes of optimizer and EMA state on the device for each trained weight, before any sharding."""
    is_ema_on_cpu = config.ema.on_cpu and config.ema.decay is not None
    return state_bytes_per_weight(config) - 4 * config.train.stochastic_rounding - 4 * is_ema_on_cpu


def _backward_peak(segments: list[Segment], train: TrainConfig, checkpointing: float, bytes_to_come: int) -> int:
    """The backward pass's peak bytes. Segments before the current one hold activations, but no gradients yet."""
    peak, before, batch_size = 0, 0, train.batch_size
    for segment in segments:
        saved = batch_size * segment.kept + (0 if train.stochastic_rounding else segment.casts)
        peak = max(peak, before + saved + batch_size * _TEMPORARIES * segment.largest)
        is_checkpointed = segment.block is not None and is_among(segment.block, checkpointing)
        before += (batch_size * segment.inputs if is_checkpointed else saved) - bytes_to_come * segment.trained_weights
    return peak
