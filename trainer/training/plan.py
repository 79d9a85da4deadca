"""Settling everything that the config left open. The leader does it once, so all ranks agree."""

import logging
import math
from typing import Any

from pydantic import BaseModel

from trainer.cache.compatibility import check_compatible, find_compatible_manifest
from trainer.cache.layout import Cache
from trainer.cache.manifest import Manifest, open_manifest
from trainer.cache.reader import CacheReader
from trainer.checkpoint.format import Checkpoint, Checkpoints, Marker, Provenance
from trainer.checkpoint.resuming import check_resumable
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.launcher import LauncherChoices
from trainer.config import Config, plain_config
from trainer.config.schema import DEFAULT_STEPS
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.loading.fingerprints import fingerprint_denoiser
from trainer.model.adapters import choose_adapters
from trainer.model.compile import should_compile
from trainer.model.lora_files import initial_lora
from trainer.results import PreprocessResult
from trainer.training.held_out import hold_out
from trainer.training.order import ORDER_VERSION, BatchOrder

log = logging.getLogger(__name__)


class RunPlan(BaseModel):
    provenance: Provenance
    resume_from: Marker | None
    held_out: list[int]
    """The samples for validation."""

    @property
    def start(self) -> int:
        """The steps that are already done."""
        return self.resume_from.step if self.resume_from else 0

    @property
    def config(self) -> Config:
        """With no `auto` left in it, except for gradient checkpointing, which depends on each device's memory."""
        return Config.model_validate(self.provenance.config)

    @property
    def steps(self) -> int:
        return int(self.provenance.config["train"]["steps"])

    def batch_order(self, reader: CacheReader) -> BatchOrder:
        return _batch_order(reader, self.held_out, self.config, self.provenance.config["train"]["global_batch_size"])


def plan_run(
    config: Config, family: Family, control: ControlPlane, checkpoints: Checkpoints, filled: PreprocessResult | None
) -> RunPlan:
    launcher = LauncherChoices.from_environment()
    checkpoint = checkpoints.newest_intact()
    manifest = _choose_manifest(config, family, checkpoint, filled.manifest if filled else None)
    recipe, train = manifest.marker.recipe, config.train

    global_batch_size = _choose_global_batch_size(config, launcher, control.size, checkpoint)
    steps, held_out = train.steps or DEFAULT_STEPS, hold_out(manifest, config.validation)
    if train.epochs:
        steps = _batch_order(CacheReader(manifest), held_out, config, global_batch_size).steps_for(train.epochs)
    accumulation = math.ceil(global_batch_size / train.batch_size / control.size)

    settled: dict[str, dict[str, Any]] = {
        "model": {"prediction_type": family.objective(config.timesteps).name},
        "data": recipe.model_dump(include={"resolution", "bucket_step", "max_aspect_ratio", "background"}),
        "lora": {
            "alpha": float(config.lora.alpha or config.lora.rank),
            "targets": sorted(config.lora.targets or (() if config.lora.init_from else family.lora_targets)) or None,
        },
        "train": {
            "steps": steps,
            "epochs": None,
            "global_batch_size": global_batch_size,
            "compile": should_compile(config, launcher, steps * accumulation),
        },
    }
    provenance = Provenance(
        family=family.name,
        denoiser=fingerprint_denoiser(family),
        adapters=checkpoint.marker.provenance.adapters
        if checkpoint
        else choose_adapters(config, family, initial_lora(config, family)),
        manifest=manifest.id,
        dataset=manifest.marker.dataset,
        samples=manifest.marker.samples,
        order_version=ORDER_VERSION,
        config={key: value | settled[key] if key in settled else value for key, value in plain_config(config).items()},
    )
    if checkpoint:
        check_resumable(checkpoint, provenance, allow_data_change=config.checkpoint.allow_data_change)
    return RunPlan(provenance=provenance, resume_from=checkpoint.marker if checkpoint else None, held_out=held_out)


def _batch_order(reader: CacheReader, held_out: list[int], config: Config, global_batch_size: int) -> BatchOrder:
    sizes = {"batch_size": config.train.batch_size, "global_batch_size": global_batch_size}
    repeats = reader.repeats.copy()
    repeats[held_out] = 0
    return BatchOrder(reader.shapes, repeats, seed=config.seed, **sizes)


def _choose_manifest(config: Config, family: Family, checkpoint: Checkpoint | None, filled: str | None) -> Manifest:
    cache = Cache.of(config)
    if filled and (manifest := open_manifest(cache, filled)):
        return manifest
    manifest = find_compatible_manifest(config, family)
    trained_on = checkpoint.marker.provenance if checkpoint and not config.checkpoint.allow_data_change else None
    if (
        trained_on
        and trained_on.dataset != manifest.marker.dataset
        and (own := open_manifest(cache, trained_on.manifest))
    ):
        log.warning(
            "The cache has newer data, but this run keeps the data it began with. "
            "To switch, add --set checkpoint.allow_data_change=true."
        )
        manifest = own
    check_compatible(manifest, config, family)
    return manifest


def _choose_global_batch_size(
    config: Config, launcher: LauncherChoices, ranks: int, checkpoint: Checkpoint | None
) -> int:
    batch_size, asked = config.train.batch_size, config.train.global_batch_size
    launched = batch_size * ranks * (launcher.accumulation_steps or 1)
    if asked and launcher.accumulation_steps and asked != launched:
        raise UsageError(
            f"train.global_batch_size is {asked}, but the launcher's gradient_accumulation_steps of "
            f"{launcher.accumulation_steps} makes it {launched}. Remove the launcher's: accumulation is derived."
        )
    if asked or not checkpoint:
        return asked or launched
    kept: int = checkpoint.marker.provenance.config["train"]["global_batch_size"]
    if kept % batch_size:
        raise UsageError(
            f"{checkpoint.folder} has a global batch size of {kept}, which is not a multiple of "
            f"train.batch_size {batch_size}. Change that, or set train.global_batch_size."
        )
    return kept
