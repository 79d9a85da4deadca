"""Resolving all that the config left open. Rank 0 does it once, so that all ranks agree."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from trainer.base.errors import UsageError
from trainer.cache.manifest import Manifest
from trainer.cache.reader import CacheReader
from trainer.checkpoint import format1
from trainer.checkpoint.branching import starting_point
from trainer.checkpoint.folder import Checkpoints, pass_over
from trainer.checkpoint.format import Checkpoint, DamagedCheckpoint, Marker, Provenance, Validation
from trainer.checkpoint.resuming import check_resumable
from trainer.checkpoint.settings import Start
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.launcher import LauncherChoices
from trainer.config import Config, plain_config, with_values
from trainer.config.schema import OptimizerConfig, ResolvedConfig
from trainer.families import Family
from trainer.families.loading.fingerprints import digest_config, has_fingerprint, sampled_fingerprint
from trainer.methods.lora.adapters import choose_adapters
from trainer.methods.lora.files import initial_lora, training_lora_digest
from trainer.model.compile import should_compile
from trainer.parallel.mesh import Mesh
from trainer.training.data_set import choose_manifest
from trainer.training.held_out import choose_held_out
from trainer.training.optimizer import learning_rate
from trainer.training.order import ORDER_VERSION
from trainer.training.schedule import batch_order, choose_global_batch_size, count_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    config: ResolvedConfig
    """The resolved config, with this host's own paths and credentials."""
    mesh: Mesh
    must_compile: bool
    """Whether the user asked for compiling, so that its failure is an error."""
    provenance: Provenance
    resume_from: Marker | None
    held_out: list[int]
    """The samples for validation."""
    is_branching: bool
    """Whether `resume_from` is that of `checkpoint.start_from`, which has yet to become the newest checkpoint."""

    @property
    def start(self) -> int:
        """The number of steps that are already done."""
        return self.resume_from.step if self.resume_from else 0

    @property
    def steps(self) -> int:
        return self.config.train.steps

    @property
    def validation_test(self) -> str:
        assert isinstance(self.provenance.validation, Validation)  # only a stored marker has format 1's
        return self.provenance.validation.test

    def is_due(self, step: int, every: int | None) -> bool:
        """Whether something that happens every so many steps, and after the last, happens at this step."""
        return every is not None and (step % every == 0 or step == self.steps)


class _Decisions(NamedTuple):
    resolved: dict[str, Any]
    """Config values, by keys such as `train.steps`."""
    provenance: Provenance
    resume_from: Marker | None
    held_out: list[int]
    is_branching: bool


def plan_run(
    config: Config,
    family: Family,
    control: ControlPlane,
    mesh: Mesh,
    checkpoints: Checkpoints,
    start: Start,
    built: str | None,
    *,
    reads_files: bool,
) -> RunPlan:
    """Resolve the plan. Every rank calls this. `built` is the id of a manifest that this start has just committed."""

    def decide() -> _Decisions:
        newest = checkpoints.newest_intact(will_load=partial(_has_steps_left, config))
        checkpoint = starting_point(config, newest) or newest
        # It may be another than `start` has seen, which came before the output's lock and any check for damage.
        actual = start._replace(begun=checkpoint.marker.provenance if checkpoint else None)
        manifest = choose_manifest(config, family, actual, built, reads_files=reads_files)
        return _decide(config, family, mesh, actual, manifest, checkpoint, is_branching=checkpoint is not newest)

    decided = control.on_rank0(decide, _Decisions)
    resolved = with_values(config, decided.resolved, "the config")
    if config.sample.every and config.sample.needs_examples and family.text:
        resolved = _with_usable_examples(resolved, control)
    values = resolved.model_dump(exclude_unset=True)
    return RunPlan(ResolvedConfig.model_validate(values), mesh, config.train.compile is True, *decided[1:])


def _with_usable_examples(config: Config, control: ControlPlane) -> Config:
    """A run that was given no prompts does without samples, sooner than fail for them."""
    files = [config.locate(path) for pair in config.sample.pairs for path in pair.references]
    if all(control.all_gather(bool(config.sample.pairs) and all(file.info() for file in files), bool)):
        return config
    log.warning(
        "The run generates no samples, since %s. Set sample.prompts or sample.pairs.",
        "not every rank sees the references that sample.from_data chose"
        if config.sample.pairs
        else "the cache was filled without sample.from_data, or has no sample whose references are plain files",
    )
    return with_values(config, {"sample.every": None}, "the config")


def catch_up(plan: RunPlan, control: ControlPlane, checkpoints: Checkpoints) -> RunPlan:
    """The plan from the newest checkpoint, which another run may have written since. Every rank calls this."""

    def newest() -> Marker | None:
        is_current = plan.is_branching or max(checkpoints.steps(), default=0) == plan.start
        return plan.resume_from if is_current else _newest_resumable(plan, checkpoints) or plan.resume_from

    return replace(plan, resume_from=control.on_rank0(newest, Marker | None))


def fall_back(plan: RunPlan, control: ControlPlane, checkpoints: Checkpoints, damage: DamagedCheckpoint) -> RunPlan:
    """The plan from the checkpoint before its own, in which loading has found damage. Every rank calls this."""

    def earlier() -> Marker | None:
        pass_over(damage)
        return _newest_resumable(plan, checkpoints, before=plan.start)

    return replace(plan, resume_from=control.on_rank0(earlier, Marker | None))


def _newest_resumable(plan: RunPlan, checkpoints: Checkpoints, before: float = math.inf) -> Marker | None:
    if not (checkpoint := checkpoints.newest_intact(before, will_load=partial(_has_steps_left, plan.config))):
        return None
    check_resumable(checkpoint, plan.provenance, allow_data_change=plan.config.checkpoint.allow_data_change)
    return checkpoint.marker


def _has_steps_left(config: Config, marker: Marker) -> bool:
    return bool(marker.step < (config.train.steps or marker.provenance.config["train"]["steps"]))


def _decide(
    config: Config,
    family: Family,
    mesh: Mesh,
    start: Start,
    manifest: Manifest,
    checkpoint: Checkpoint | None,
    *,
    is_branching: bool,
) -> _Decisions:
    launcher = LauncherChoices.from_environment()
    train, lora, begun = config.train, config.lora, start.begun
    recipe = manifest.marker.recipe
    scheduler = family.files.config("scheduler")
    if begun and not begun.scheduler:
        shift = begun.config["timesteps"]["shift"] = format1.timestep_shift(begun.config, scheduler)
        config = with_values(config, {"timesteps.shift": config.timesteps.shift or shift}, "the config")

    samples = CacheReader(manifest)
    held_out = choose_held_out(config, samples, begun)
    global_batch_size = choose_global_batch_size(train, mesh, launcher.accumulation_steps, checkpoint)
    steps = count_steps(train, batch_order(samples, held_out.samples, config, global_batch_size))
    steps = start.length(steps, has_other_data=begun is not None and begun.dataset != manifest.marker.dataset)
    micro_batches = steps * mesh.accumulation_steps(global_batch_size, train.batch_size)
    prediction_type = family.noise_process(config.timesteps).prediction_type

    data = recipe.model_dump(include={"resolution", "bucket_step", "max_aspect_ratio", "background"})
    resolved = {f"data.{key}": value for key, value in data.items()} | {
        **recipe.clip_settings,
        "model.prediction_type": prediction_type,
        "lora.alpha": float(lora.alpha or lora.rank),
        "lora.targets": sorted(lora.targets or (() if lora.init_from else family.lora.targets)) or None,
        "timesteps.shift": config.timesteps.shift,
        "train.steps": steps,
        **dict.fromkeys(["train.epochs", "train.min_steps", "train.max_steps"]),
        "train.global_batch_size": global_batch_size,
        "train.compile": should_compile(config, family, launcher, micro_batches),
    }
    if config.timesteps.sampling == "auto":  # docs/performance.md has the measurements
        resolved["timesteps.sampling"] = "stratified" if prediction_type == "flow" else "importance"
    if config.sample.needs_examples:
        resolved["sample.pairs"] = [pair.model_dump() for pair in start.examples(config) or manifest.marker.examples]

    provenance = Provenance(
        family=family.name,
        denoiser=_denoiser_fingerprint(family, begun),
        commit=family.files.commit,
        adapters=begun.adapters if begun else choose_adapters(config, family, initial_lora(config, family)),
        manifest=manifest.id,
        dataset=manifest.marker.dataset,
        samples=manifest.marker.samples,
        order_version=ORDER_VERSION,
        validation=held_out.record,
        config=plain_config(with_values(config, resolved, "the config")),
        training_adapter=training_lora_digest(config),
        shares=samples.shares,
        scheduler=digest_config(scheduler),
        choices=start.choices,
    )
    marker = checkpoint.marker if checkpoint else None
    if checkpoint:
        check_resumable(checkpoint, provenance, allow_data_change=config.checkpoint.allow_data_change)
    _check_schedule(config.optimizer, steps, marker)
    return _Decisions(resolved, provenance, marker, held_out.samples, is_branching)


def _denoiser_fingerprint(family: Family, begun: Provenance | None) -> str:
    """The same weights can have more than one fingerprint, and a run keeps the one that it began with."""
    if begun and has_fingerprint(family.files, [family.denoiser], begun.denoiser):
        return begun.denoiser
    return sampled_fingerprint(family.files, [family.denoiser])


def _check_schedule(optimizer: OptimizerConfig, steps: int, resumed: Marker | None) -> None:
    """Refuse a schedule that begins later than the run does. If a resume changes the schedule, give its real rates."""
    done = resumed.step if resumed else 0
    if optimizer.schedule_start > done:
        raise UsageError(
            f"optimizer.schedule_start is {optimizer.schedule_start}, but the run goes on from step {done}, "
            f"and would have no rate until then. Set it to {done}."
        )
    if not resumed or done == steps:
        return
    then = resumed.provenance.parsed_config()
    if (then.optimizer, then.train.steps) == (optimizer, steps):
        return
    first = learning_rate(optimizer, done + 1, steps)
    last = learning_rate(optimizer, steps, steps)
    if optimizer.schedule == "constant" and first == last:
        log.info("Steps %d to %d train at the rate %.3g.", done + 1, steps, first)
        return
    rates = f"Steps {done + 1} to {steps} train at rates from {first:.3g} to {last:.3g}"
    if optimizer.restarts or done + 1 < optimizer.schedule_start + optimizer.warmup_steps:
        rates += f", on a schedule that peaks at {optimizer.lr:.3g}"
    if optimizer.schedule_start == done:
        log.info("%s.", rates)
    else:
        log.warning(
            "%s: the rest of a %s schedule over all the steps since %d. To begin a new schedule at optimizer.lr "
            "(%.3g) instead, add --set optimizer.schedule_start=%d.",
            *(rates, optimizer.schedule, optimizer.schedule_start, optimizer.lr, done),
        )
