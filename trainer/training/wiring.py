"""Building the loop's parts from a plan, in the order that memory and the strategies require."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from trainer.base.devices import is_accelerator
from trainer.base.text import count
from trainer.cache.reader import CacheReader
from trainer.checkpoint.format import Checkpoint, DamagedCheckpoint, Marker
from trainer.checkpoint.output import Output
from trainer.checkpoint.progress import Health
from trainer.checkpoint.saving import Saver
from trainer.families import Family
from trainer.memory.tracing import trace_pass
from trainer.model.activation_checkpointing import enable_activation_checkpointing
from trainer.model.build import choose_checkpointing, load_networks, place_model
from trainer.model.networks import Networks
from trainer.parallel.engines import Engine
from trainer.parallel.engines.loss_scale import LossScale
from trainer.report.recorder import Recorder
from trainer.training.callbacks import Callback, EvalContext, pending_callbacks
from trainer.training.data.batches import BatchLoader
from trainer.training.data.captions import LiveCaptions, TrainedCaptions
from trainer.training.data.order import BatchOrder
from trainer.training.data.schedule import batch_order
from trainer.training.health import HealthCheck, WeightTest, changed_arithmetic
from trainer.training.importance import learn_density
from trainer.training.loop import Loop
from trainer.training.metrics import MetricsBuffer
from trainer.training.plan import RunPlan, fall_back
from trainer.training.profiling import StepProfiler
from trainer.training.rescue import Rescue
from trainer.training.state import TrainingState
from trainer.training.step import ForwardBackward
from trainer.training.stragglers import StragglerDetector
from trainer.training.tally import StepCounter, forgiving_faults
from trainer.training.throughput import Workload
from trainer.training.update.ema import EMA
from trainer.training.update.host_threads import share_cores_for_update
from trainer.training.update.optimizer import create_optimizer
from trainer.training.update.tracking import UpdateTracker

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """The parts of a loop that do not depend on the step at which it starts."""

    family: Family
    order: BatchOrder
    networks: Networks
    loader: BatchLoader
    forward_backward: ForwardBackward
    ema: EMA
    state: TrainingState
    stragglers: StragglerDetector
    workload: Workload


@contextmanager
def build_parts(plan: RunPlan, family: Family, engine: Engine, reader: CacheReader) -> Iterator[Parts]:
    """Load, compile and warm up the model. This is the last of a run's checks, and writes nothing to its output."""
    config, group, adapters = plan.config, engine.group, plan.provenance.adapters
    order = batch_order(reader, plan.held_out, config, config.train.global_batch_size)
    networks = load_networks(config, family, adapters, group, is_resuming=bool(plan.start))
    trained_weights = sum(parameter.numel() for parameter in networks.trained_parameters().values())
    loader = _build_loader(plan, family, engine, reader, order, networks)
    warm_up_batches = order.warm_up_batches(reader.bucket_sizes, padded=loader.pad)

    largest = warm_up_batches[0]
    latent, sizes = loader.load(largest).noisy.shape[1:], reader.bucket_sizes[reader.buckets[largest.samples[0]]]
    trace = trace_pass(config, family, adapters, latent, sizes, on_gpu=is_accelerator(group.control.device))
    if (checkpointing := config.train.gradient_checkpointing) == "auto":
        checkpointing = choose_checkpointing(config, trace, engine)
    enable_activation_checkpointing(networks.backbones, float(checkpointing))
    place_model(config, family, networks, engine)

    parameters = networks.trained_parameters()  # anew, since sharding replaces them
    optimizer = create_optimizer(parameters, config.optimizer, config.seed)
    ema, state = EMA(optimizer, config.ema), TrainingState(config, engine, parameters, optimizer, loader.density)
    share_cores_for_update(optimizer, config, group.control)
    stragglers = StragglerDetector(group.control, times_forward=engine.shares.weights == group.mesh.context == 1)
    forward_backward = ForwardBackward(plan, family, engine, networks, loader, stragglers, warm_up_batches)
    if group.control.is_rank0:
        _describe(plan, order, trained_weights, padded=loader.pad)

    with forward_backward.prepared(optimizer, trained_weights):
        workload = Workload(trace, sizes, reader)
        yield Parts(family, order, networks, loader, forward_backward, ema, state, stragglers, workload)


def restore(plan: RunPlan, state: TrainingState, output: Output) -> RunPlan:
    """Load the plan's checkpoint, or else the newest that is not damaged. Returns the plan from that step."""
    while plan.resume_from:
        try:
            state.restore(Checkpoint(output.checkpoints.at(plan.start), plan.resume_from), output.writers)
            break
        except DamagedCheckpoint as damage:
            plan = fall_back(plan, state.engine.group.control, output.checkpoints, damage)
    return plan


def build_loop(
    plan: RunPlan, parts: Parts, output: Output, recorder: Recorder | None, callbacks: Sequence[Callback]
) -> tuple[Loop, Rescue]:
    """A loop from the plan's start, to which the parts have been restored, and what saves its work if it fails."""
    family, order, networks, loader, forward_backward, ema, state, stragglers, workload = parts
    engine, group = state.engine, state.engine.group
    counter = StepCounter(order, scales_loss=engine.loss_scale.enabled)
    if plan.resume_from:
        _resume_progress(plan, plan.resume_from, counter, state)
    if recorder:
        recorder.skipped_steps(state.progress.tally.skipped_steps)
    saver = Saver(output, group, state, plan.provenance, plan.start)
    context = EvalContext(engine, networks, loader, state, saver, recorder)
    health = HealthCheck(plan, WeightTest(plan, family, order, context), context, output.checkpoints)
    health.check_start()
    if plan.config.timesteps.sampling == "importance" and not loader.density.bands:
        learn_density(plan.steps, order, loader, engine, networks, forward_backward.loss_of)
    for callback in pending_callbacks(callbacks, plan.start, group.control):
        callback.run(plan.start, context)
    metrics = MetricsBuffer(plan, group, loader.reader, counter, state.progress, stragglers, workload, recorder)
    updates = UpdateTracker(state.optimizer, group.control.device)
    profiler = StepProfiler(plan, output, group.control)
    loop = Loop(plan, order, forward_backward, ema, updates, metrics, health, stragglers, profiler, context, callbacks)
    return loop, Rescue(plan, group.control, output, state, updates, saver, metrics, health)


def _resume_progress(plan: RunPlan, marker: Marker, counter: StepCounter, state: TrainingState) -> None:
    tally = marker.tally or counter.estimate(marker.step)
    then, now = marker.provenance, plan.provenance
    may_be_mended = then.dataset != now.dataset or changed_arithmetic(then, now)
    if may_be_mended and marker.step < plan.steps:
        if tally.faulty_steps:  # each has halved fp16's loss scale, which would take thousands of steps to recover
            engine = state.engine
            engine.loss_scale.restore(LossScale(engine.group.control.device, enabled=True).state())
        tally = forgiving_faults(tally)
    state.progress.tally = tally
    state.progress.health = marker.health or Health()


def _build_loader(
    plan: RunPlan, family: Family, engine: Engine, reader: CacheReader, order: BatchOrder, networks: Networks
) -> BatchLoader:
    config, device = plan.config, engine.group.control.device
    captions: LiveCaptions | TrainedCaptions | None = None
    if family.text and networks.text_encoders:
        captions = TrainedCaptions(family, family.text, networks.text_encoders, drops=config.captions.dropout > 0)
    elif family.text and not reader.manifest.marker.recipe.is_cached(family.text.name):
        captions = LiveCaptions(family.text, reader, device)
    inputs = [kind for kind in family.inputs if kind is not family.latent and not (captions and kind is family.text)]
    pad = config.train.compile or config.train.cuda_graphs or engine.needs_equal_batches
    objective = family.objective(config.timesteps)
    return BatchLoader(reader, order, config, objective, inputs, device, engine.dtype, pad, captions)


def _describe(plan: RunPlan, order: BatchOrder, trained_weights: int, *, padded: bool) -> None:
    log.info(
        "Training %s (%s, %s) for %s: %s of %s each, %.1f steps an epoch, %s",
        plan.provenance.family,
        plan.config.trained_kind,
        count(trained_weights, "weight"),
        count(plan.steps, "step"),
        count(order.micro_batches_per_step, "micro-batch", "micro-batches"),
        count(order.batch_size, "clip" if plan.config.data.frames else "image"),
        1 / order.epochs_in(1),
        "compiled" if plan.config.train.compile else "not compiled",
    )
    if plan.mesh.context > 1:
        log.info("Each sample's tokens are split over %d ranks", plan.mesh.context)
    if plan.held_out:
        log.info("Holding %s out for validation", count(len(plan.held_out), "sample"))
    if short := order.short_micro_batches:
        padding = ", and are padded with zero-weight copies" if padded else ""
        log.info("In each epoch, %d of %d micro-batches are short%s", short, order.micro_batches_per_epoch, padding)
    if idle := -order.micro_batches_per_step % (ranks := plan.mesh.dp_size):
        log.warning(
            "%d of %d %s idle through one micro-batch of each step. For full speed, make train.global_batch_size "
            "a multiple of %d.",
            *(idle, ranks, "groups of ranks" if plan.mesh.context > 1 else "ranks", order.batch_size * ranks),
        )
