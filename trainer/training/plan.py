"""Resolving all that the config left open. Rank 0 does it once, so that all ranks agree."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainer.cache.compatibility import check_compatible, find_compatible_manifest
from trainer.cache.layout import Cache
from trainer.cache.manifest import Manifest, open_manifest
from trainer.cache.plan.freshness import report_freshness
from trainer.cache.reader import CacheReader
from trainer.checkpoint.branching import starting_point
from trainer.checkpoint.folder import Checkpoints, pass_over
from trainer.checkpoint.format import Checkpoint, DamagedCheckpoint, Marker, Provenance
from trainer.checkpoint.resuming import check_resumable
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.launcher import LauncherChoices
from trainer.config import Config, plain_config, with_values
from trainer.config.schema import ResolvedConfig
from trainer.data.holdout import hold_out
from trainer.families import Family
from trainer.families.loading.fingerprints import sampled_fingerprint
from trainer.model.compile import should_compile
from trainer.model.lora.adapters import choose_adapters
from trainer.model.lora.files import initial_lora, training_lora_digest
from trainer.parallel.mesh import Mesh
from trainer.training.data.order import ORDER_VERSION
from trainer.training.data.schedule import batch_order, choose_global_batch_size, count_steps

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
    config: Config, family: Family, control: ControlPlane, mesh: Mesh, checkpoints: Checkpoints, built: str | None
) -> RunPlan:
    """Resolve the plan. Every rank calls this. `built` is the id of a manifest that this run has just committed."""
    decided = control.on_rank0(lambda: _decide(config, family, mesh, checkpoints, built), _Decisions)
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


def choose_held_out(config: Config, samples: CacheReader, saved: Provenance | None = None) -> tuple[list[int], bool]:
    """The samples for validation, and whether near-copies are kept together. A run keeps the rule it began with."""
    own = np.flatnonzero(samples.repeats == 0).tolist()  # a source for validation has no repeats
    if not config.validation.split:
        return own, False
    has_begun = saved and saved.parsed_config().validation.split
    near_copies = saved.holds_near_copies if saved and has_begun else True
    if near_copies and not samples.manifest.has_thumbnails:
        near_copies = False
        log.warning(
            "The cache has no thumbnails, so %s. --phase preprocess with validation.split adds them.",
            "this run holds out other images from now on" if has_begun else "the validation split may part near-copies",
        )
    return sorted({*own, *hold_out(samples.origins(with_thumbnails=near_copies), config.validation)}), near_copies


def _decide(config: Config, family: Family, mesh: Mesh, checkpoints: Checkpoints, built: str | None) -> _Decisions:
    launcher = LauncherChoices.from_environment()
    newest = checkpoints.newest_intact(will_load=partial(_has_steps_left, config))
    checkpoint = starting_point(config, newest) or newest
    manifest, train, lora = _choose_manifest(config, family, checkpoint, built), config.train, config.lora
    global_batch_size = choose_global_batch_size(train, mesh, launcher.accumulation_steps, checkpoint)
    saved, samples = checkpoint.marker.provenance if checkpoint else None, CacheReader(manifest)
    held_out, holds_near_copies = choose_held_out(config, samples, saved)
    steps = count_steps(train, batch_order(samples, held_out, config, global_batch_size))
    keeps_length = bool(saved and saved.keeps_length and train.bounds_epochs)
    if saved and keeps_length:
        steps = _kept_length(saved, steps)
    micro_batches = steps * mesh.accumulation_steps(global_batch_size, train.batch_size)
    data = manifest.marker.recipe.model_dump(include={"resolution", "bucket_step", "max_aspect_ratio", "background"})
    resolved = {f"data.{key}": value for key, value in data.items()} | {
        **manifest.marker.recipe.clip_settings,
        "model.prediction_type": family.objective(config.timesteps).name,
        "lora.alpha": float(lora.alpha or lora.rank),
        "lora.targets": sorted(lora.targets or (() if lora.init_from else family.lora.targets)) or None,
        "train.steps": steps,
        **dict.fromkeys(["train.epochs", "train.min_steps", "train.max_steps"]),
        "train.global_batch_size": global_batch_size,
        "train.compile": should_compile(config, family, launcher, micro_batches),
    }
    if config.sample.needs_examples:
        resolved["sample.pairs"] = [pair.model_dump() for pair in manifest.marker.examples]
    provenance = Provenance(
        family=family.name,
        denoiser=sampled_fingerprint(family.files, [family.denoiser]),
        adapters=saved.adapters if saved else choose_adapters(config, family, initial_lora(config, family)),
        manifest=manifest.id,
        dataset=manifest.marker.dataset,
        samples=manifest.marker.samples,
        order_version=ORDER_VERSION,
        holds_near_copies=holds_near_copies,
        keeps_length=keeps_length,
        config=plain_config(with_values(config, resolved, "the config")),
        training_adapter=training_lora_digest(config),
    )
    if checkpoint:
        check_resumable(checkpoint, provenance, allow_data_change=config.checkpoint.allow_data_change)
    return _Decisions(
        resolved, provenance, checkpoint.marker if checkpoint else None, held_out, checkpoint is not newest
    )


def _kept_length(saved: Provenance, by_data: int) -> int:
    """The shipped configs once had fixed lengths. Another would change the schedule of a run that began with one."""
    steps: int = saved.config["train"]["steps"]
    if steps != by_data:
        log.warning(
            "The config's length now follows the data, and would be %d steps. This run began with %d, and keeps them. "
            "To change that, set train.steps.",
            *(by_data, steps),
        )
    return steps


def _choose_manifest(config: Config, family: Family, checkpoint: Checkpoint | None, built: str | None) -> Manifest:
    cache = Cache.of(config)
    if built and (manifest := open_manifest(cache, built)):
        return manifest
    manifest = find_compatible_manifest(config, family)
    then = checkpoint.marker.provenance if checkpoint and not config.checkpoint.allow_data_change else None
    if then and then.dataset != manifest.marker.dataset and (own := open_manifest(cache, then.manifest)):
        log.warning(
            "The cache has newer data, but this run keeps the data it began with. "
            "To switch, add --set checkpoint.allow_data_change=true."
        )
        check_compatible(own, config, family)
        return own
    check_compatible(manifest, config, family)
    report_freshness(config, family, manifest)
    return manifest
