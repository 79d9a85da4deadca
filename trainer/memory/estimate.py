"""The peak memory of a step's tensors on one device, uncompiled."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.families.inputs import DTYPES
from trainer.memory.tracing import Segment, Trace
from trainer.model.activation_checkpointing import is_among
from trainer.model.quantisation import bytes_on_device, bytes_per_weight, pinned_bytes
from trainer.model.stochastic_rounding import CHUNK_WEIGHTS, WORKING_BYTES_PER_WEIGHT
from trainer.parallel.memory import strategy_overhead
from trainer.parallel.mesh import Mesh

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
    sampling_bytes: int
    """The peak while the run generates samples, or 0 if it generates none."""
    host_bytes: int
    """Each rank's own host memory for the layers of `train.offload_blocks`, and for a quantised other expert."""

    @property
    def run_bytes(self) -> int:
        """Validation needs less than a step, since it has the same batch size and keeps no activations."""
        return max(self.peak_bytes, self.sampling_bytes)


def estimate_footprint(trace: Trace, config: Config, mesh: Mesh, budget: float) -> Footprint:
    """A step's memory. `gradient_checkpointing: auto` takes the least checkpointing that fits in `budget` bytes."""
    asked = config.train.gradient_checkpointing
    for share in _CHECKPOINTING if asked == "auto" else [float(asked)]:
        if (footprint := _footprint(trace, config, mesh, share)).peak_bytes <= budget:
            break
    return footprint


def _footprint(trace: Trace, config: Config, mesh: Mesh, checkpointing: float) -> Footprint:
    train, dtype, shares = config.train, DTYPES[trace.precision], mesh.shares(config.distributed)
    counts = trace.counts
    overhead = strategy_overhead(config.distributed, mesh, counts, dtype.itemsize, bytes_per_weight(train, dtype))
    trained, trained_size = counts.whole.trained, dtype.itemsize if train.stochastic_rounding else 4
    frozen = (counts.whole.frozen - sum(trace.frozen_by_block)) * dtype.itemsize
    whole = frozen + bytes_on_device(trace.frozen_by_block, train, dtype) + trained * trained_size
    weights = int(whole * shares.weights) + trace.text_encoder_bytes + trace.training_adapter_bytes
    gradients = int(trained * trained_size * shares.gradients)
    optimizer = int(trained * state_bytes_on_device(config) * shares.optimizer) + overhead.lasting

    restoring = counts.largest_layer * dtype.itemsize if train.quantise != "none" or train.offload_blocks else 0
    # Without accumulation, gradients take the place of the activations that they come from.
    no_accumulation = mesh.size == 1 and train.global_batch_size in (None, train.batch_size) and not train.cuda_graphs
    has_casts = not (train.stochastic_rounding or overhead.casts_weights)
    segments = [segment.split(mesh.context) for segment in trace.segments]
    passes = _backward_peak(segments, train.batch_size, checkpointing, trained_size * no_accumulation, has_casts)
    passes, updating = passes + restoring + overhead.in_passes, overhead.between_passes
    if train.stochastic_rounding:
        updating += min(CHUNK_WEIGHTS + counts.largest_layer, trained) * WORKING_BYTES_PER_WEIGHT
    pool = passes if train.cuda_graphs else 0  # graphs keep their memory
    parts = weights, gradients, optimizer, max(passes, pool + updating)

    # The VAE's decoder needs far more than the denoiser does without a backward pass.
    keeps_gradients = mesh.size > 1 or train.cuda_graphs
    sampling = trace.decoding_bytes and weights + gradients * keeps_gradients + optimizer + pool + trace.decoding_bytes
    return Footprint(
        trace.precision,
        trained,
        checkpointing,
        *parts,
        peak_bytes=sum(parts),
        sampling_bytes=sampling,
        host_bytes=_host_bytes(trace, config),
    )


def _host_bytes(trace: Trace, config: Config) -> int:
    train = config.train
    dtype = DTYPES[trace.precision]
    total = pinned_bytes(trace.layers_by_block, train, dtype)
    if trace.has_other_expert and config.sample.every and train.quantise != "none":  # or it stays in its file
        total += int(sum(trace.frozen_by_block) * bytes_per_weight(train, dtype))
    return total


def state_bytes_per_weight(config: Config) -> int:
    return _STATE_BYTES[config.optimizer.name] + 4 * (config.ema.decay is not None)


def state_bytes_on_device(config: Config) -> int:
    """The bytes of optimizer and EMA state on the device for each trained weight, before any sharding."""
    is_ema_on_cpu = config.ema.on_cpu and config.ema.decay is not None
    return state_bytes_per_weight(config) - 4 * config.train.stochastic_rounding - 4 * is_ema_on_cpu


def _backward_peak(
    segments: list[Segment], batch_size: int, checkpointing: float, bytes_to_come: int, has_casts: bool
) -> int:
    """The backward pass's peak bytes. Segments before the current one hold activations, but no gradients yet."""
    peak, before = 0, 0
    for segment in segments:
        saved = batch_size * segment.kept + segment.casts * has_casts
        peak = max(peak, before + saved + batch_size * _TEMPORARIES * segment.largest)
        is_checkpointed = segment.block is not None and is_among(segment.block, checkpointing)
        before += (batch_size * segment.inputs if is_checkpointed else saved) - bytes_to_come * segment.trained_weights
    return peak
