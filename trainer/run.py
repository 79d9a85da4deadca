"""The phases of a run, in order."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from trainer.base import activity
from trainer.base.devices import release_memory
from trainer.base.errors import Interrupted
from trainer.base.results import PreprocessResult, TrainResult
from trainer.cache.build.builder import fill_cache
from trainer.cache.build.parts import JobPart
from trainer.cache.mirror import Mirror
from trainer.cache.plan.references import check_references
from trainer.cache.reader import CacheReader
from trainer.cache.replicas import check_caches, obtain_manifest
from trainer.checkpoint.branching import branch, is_rewind, recorded_start
from trainer.checkpoint.disk_space import check_disk_space
from trainer.checkpoint.format import Checkpoint, DamagedCheckpoint, Provenance
from trainer.checkpoint.output import Output
from trainer.checkpoint.ownership import Ownership
from trainer.checkpoint.progress import Tally
from trainer.checkpoint.settings import Start, choices_in
from trainer.checks import check_features, check_job, check_memory, find_inputs
from trainer.cluster.control_plane import ControlPlane, join_job
from trainer.cluster.health.incident import archive_incident
from trainer.cluster.health.preflight import check_cluster
from trainer.cluster.memory import explaining_oom
from trainer.cluster.signals import signals_deferred
from trainer.cluster.topology import separate_tasks
from trainer.config import Config, with_values
from trainer.config.schema import PairConfig
from trainer.evaluation import create_callbacks
from trainer.exporting import export_run
from trainer.families import Family, check_model, open_family, settle_clips, stored_networks
from trainer.families.loading.fingerprints import require_same_weights
from trainer.memory.fitting import check_encoding_fits
from trainer.memory.remedies import ways_to_save
from trainer.model.kernels import chosen_kernels
from trainer.parallel.engines import start_engine
from trainer.report.page import Run
from trainer.report.recorder import Recorder
from trainer.report.status import StatusWriter
from trainer.sampling.jobs import plan_jobs
from trainer.sampling.regularisation import check_none_missing, generate_missing
from trainer.storage import is_url
from trainer.training.callbacks import Callbacks
from trainer.training.data_set import describe_kept_data, needs_preprocessing
from trainer.training.earlier_work import rewind, set_earlier_run_aside
from trainer.training.plan import RunPlan, catch_up, fall_back, plan_run
from trainer.training.requests import Requests
from trainer.training.state import TrainingState
from trainer.training.trainer import EarlyStop, Trainer

log = logging.getLogger(__name__)


def preprocess(config: Config, shard: str | None) -> PreprocessResult:
    part = JobPart.parse(shard) if shard is not None else None
    with separate_tasks() if part else nullcontext(), join_job(config) as control:
        check_cluster(control, config, trains=False)
        control.on_rank0(lambda: find_inputs(config))
        control.on_rank0(lambda: check_none_missing(config))
        family = open_family(config)
        config = settle_clips(config, family)
        check_references(config, family)
        if config.sample.every and family.reference and not config.sample.needs_examples:
            plan_jobs(config, family)  # its prompts may be encoded with their references
        control.on_rank0(lambda: check_model(family, config, encodes=True))
        check_encoding_fits(config, family, control)
        return fill_cache(config, family, control, part)


@dataclass(frozen=True)
class PreparedRun:
    """Everything that is resolved before a process group exists."""

    plan: RunPlan
    family: Family
    output: Output
    ownership: Ownership
    status: StatusWriter
    callbacks: Callbacks
    preprocessed: PreprocessResult | None
    began: float
    """When the run began, by `time.monotonic`."""


def train(config: Config, *, preprocess: bool) -> TrainResult:
    activity.seconds_spent(reset=True)
    with join_job(config) as control, prepare(config, control, preprocess=preprocess) as run:
        plan, stop = run.plan, None
        # Only a checkpoint that is marked as finished is known to be fit for export. Any other is tested first.
        finished_steps = control.on_rank0(run.output.checkpoints.finished_steps, set[int])
        is_finished = plan.start == plan.steps and plan.start in finished_steps
        if is_finished and not run.callbacks.pending_at(plan.start, control):
            log.info("Step %d is already done. Raise train.steps to go on.", plan.steps)
            _take_over(run, control)
        else:
            plan, stop = attempt(run, control)
            release_memory()
        step = stop.step if stop else plan.steps
        result = TrainResult(step, plan.start or None, str(run.output.checkpoints.at(step)), [], run.preprocessed)
        tally = control.on_rank0(lambda: run.output.checkpoints.open(step).marker.tally, Tally | None)
        result = replace(result, skipped_steps=tally.skipped_steps if tally else 0)
        if stop is None:
            result = replace(
                result, exports=control.on_rank0(lambda: export_run(plan, run.family, run.output, control.device))
            )
            with activity.phase("writing the report"):
                run.status.end("done")
            return result
        outcome = f"Step {stop.step} is saved, and the same command resumes from it."
        interruption = Interrupted(stop.signal_number, outcome) if stop.signal_number else None
        run.status.end("stopped", message := str(interruption or f"Stopped by train.max_minutes. {outcome}"))
    # Raised only after all ranks have left the job, since a launcher kills the rest as soon as one has exited.
    if interruption:
        raise interruption
    log.info("%s", message)
    return replace(result, state="stopped")


@contextmanager
def prepare(config: Config, control: ControlPlane, *, preprocess: bool) -> Iterator[PreparedRun]:
    """Check the job, lock the output folder for the length of the block, fill the cache and resolve the plan."""
    began = time.monotonic()
    shipped = config.shipped
    config, mesh, _ = check_job(config, control)
    start = Start(choices_in(config, shipped), control.on_rank0(lambda: recorded_start(config), Provenance | None))
    config = start.keep_settings(config)
    encodes = preprocess and control.on_rank0(lambda: needs_preprocessing(config, start), bool)
    if encodes or (preprocess and config.demo):
        control.on_rank0(lambda: find_inputs(config))
    elif not start.begun or config.checkpoint.allow_data_change:
        check_caches(config, control)
    family, output = open_family(config), Output.of(config)
    config = settle_clips(config, family)
    control.on_rank0(lambda: check_features(config, family, control))
    check_memory(config, family, control, mesh, output, encodes=encodes)
    control.on_rank0(lambda: check_model(family, config, encodes=encodes, download=True))
    ownership = Ownership(output.root, control.job)
    status = StatusWriter(ownership.root, control.job, config.distributed.heartbeat_timeout)
    with ExitStack() as held, control.on_failure(status.fail):
        control.on_rank0(lambda: held.enter_context(ownership.locked()))
        if control.is_rank0 or (control.me.local_rank == 0 and is_url(config.output_dir)):
            check_disk_space(config, family, output, share=control.ranks_on_this_host / control.size)
        output = replace(output.with_writers(control), root=ownership.root)
        control.on_rank0(lambda: _claim(ownership, status) if ownership.is_vacant() else None)
        filled = _fill_cache(config, family, control, start) if encodes else None
        built = filled.manifest if filled else None
        plan = plan_run(config, family, control, mesh, output.checkpoints, start, built, reads_files=preprocess)
        if preprocess and not encodes:
            filled = control.on_rank0(lambda: describe_kept_data(config, plan.provenance), PreprocessResult)
        status.update(step=plan.start, steps=plan.steps)
        yield PreparedRun(
            plan, family, output, ownership, status, create_callbacks(plan, family, output), filled, began
        )


def _fill_cache(config: Config, family: Family, control: ControlPlane, start: Start) -> PreprocessResult:
    generate_missing(config, family, control)
    if examples := control.on_rank0(lambda: start.examples(config), list[PairConfig]):  # so that they are encoded
        config = with_values(config, {"sample.pairs": [pair.model_dump() for pair in examples]}, "the config")
    return fill_cache(config, family, control)


def attempt(run: PreparedRun, control: ControlPlane) -> tuple[RunPlan, EarlyStop | None]:
    """Form the process group and train from the newest checkpoint. After a failure, a fresh process tries again."""
    plan, config, family = run.plan, run.plan.config, run.family
    require_same_weights(family.files, stored_networks(family), control)
    remedies = list(ways_to_save(config))
    with (
        explaining_oom(remedies),
        chosen_kernels(config.train, family),
        start_engine(control, config, plan.mesh) as engine,
    ):
        manifest = obtain_manifest(config, engine.group, plan.provenance.manifest, plan.provenance.dataset)
        if family.text and (config.lora.text_encoder or not manifest.marker.recipe.holds_captions):
            require_same_weights(family.files, family.text.encoders, control)
        reader = CacheReader(manifest, Mirror.of(config.cache, manifest))
        run.callbacks.before_loading(reader, control.device)
        trainer = Trainer(plan, family, engine, reader)
        with trainer.warmed_up():
            plan = _restore(_take_over(run, control), trainer.state, run.output)
            run.status.update(step=plan.start, steps=plan.steps)
            recorder = _start_recording(run, plan, reader, control.size) if control.is_rank0 else None
            trainer.begin(plan, run.output, recorder, run.callbacks)
            training = activity.phase(activity.TRAINING, plan.steps, done=plan.start, uses_step_timeout=True)
            with (
                signals_deferred() as signals,
                control.on_failure(trainer.rescue),
                explaining_oom(remedies),
                training as phase,
            ):
                run.status.training = phase
                requests = Requests(plan, engine.group, trainer.saver, run.ownership, signals, run.began)
                return plan, trainer.train(requests)


def _restore(plan: RunPlan, state: TrainingState, output: Output) -> RunPlan:
    """Load the plan's checkpoint, or else the newest that is not damaged. Returns the plan from that step."""
    while plan.resume_from:
        try:
            state.restore(Checkpoint(output.checkpoints.at(plan.start), plan.resume_from), output.writers)
            break
        except DamagedCheckpoint as damage:
            plan = fall_back(plan, state.engine.group.control, output.checkpoints, damage)
    return plan


def _claim(ownership: Ownership, status: StatusWriter) -> None:
    ownership.claim()
    status.start()
    archive_incident(ownership.root)


def _take_over(run: PreparedRun, control: ControlPlane) -> RunPlan:
    """Claim an output that another run may still be writing to, and go on from that run's newest checkpoint."""
    plan = run.plan
    if not control.on_rank0(lambda: run.ownership.is_claimed, bool):
        plan = catch_up(plan, control, run.output.checkpoints)  # which may refuse, so before the claim
        control.on_rank0(lambda: _claim(run.ownership, run.status))
        plan = catch_up(plan, control, run.output.checkpoints)
        run.status.update(step=plan.start, steps=plan.steps)
    control.on_rank0(run.ownership.sign)
    if control.rank in run.output.writers:
        control.write_incidents_to(run.output.root)
    control.on_rank0(lambda: _make_way(plan, run.output, run.status))
    return plan


def _make_way(plan: RunPlan, output: Output, status: StatusWriter) -> None:
    """Make the plan's starting point the newest work in the output, and lose nothing that is there."""
    if plan.is_branching and is_rewind(plan.config, plan.start):
        rewind(output, plan.start)
        return
    if plan.is_branching or not plan.start:
        set_earlier_run_aside(plan.config, output, has_ended=status.has_replaced_a_run)
    if plan.is_branching:
        with activity.phase("starting from the checkpoint"):
            branch(plan.config, output)


def _start_recording(run: PreparedRun, plan: RunPlan, reader: CacheReader, ranks: int) -> Recorder:
    opens_sources = run.preprocessed is not None
    facts = Run(run.output.root, run.family.name, plan.start, plan.steps, ranks, plan.held_out, opens_sources)
    recorder = Recorder(plan.config, facts, reader, run.status)
    run.status.on_end = recorder.close
    return recorder
