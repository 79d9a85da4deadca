"""The checks that a run makes before it loads its model."""

import logging
from typing import Any

from trainer import demo
from trainer.base.devices import is_accelerator
from trainer.base.errors import UsageError
from trainer.cache.compatibility import require_manifest
from trainer.cache.plan.references import check_references
from trainer.cache.replicas import check_caches
from trainer.checkpoint.disk_space import check_disk_space
from trainer.checkpoint.format import DamagedCheckpoint
from trainer.checkpoint.output import Output
from trainer.cluster.ancestry import is_elastic
from trainer.cluster.control_plane import ControlPlane, join_job
from trainer.cluster.health.preflight import check_cluster
from trainer.cluster.health.probe import Links, probe_links
from trainer.cluster.launcher import reconcile
from trainer.cluster.rendezvous import describe_members, launcher_holds_store
from trainer.config import Config, with_values
from trainer.data.sources import check_sources_exist
from trainer.export import check_exportable
from trainer.export.hub import create_repository
from trainer.families import Family, check_model, open_family
from trainer.memory.fitting import check_encoding_fits, check_training_fits
from trainer.methods.lora.files import check_lora_files
from trainer.model.kernels import check_kernels, check_sharded_quantisation
from trainer.model.token_routing import check_token_routing
from trainer.objectives import create_objective
from trainer.parallel.mesh import Mesh
from trainer.report.trackers import import_trackers
from trainer.sampling.distilled import announce_distillation
from trainer.sampling.generator import ImageGenerator
from trainer.sampling.jobs import plan_jobs
from trainer.training.callbacks import create_plugin_callback
from trainer.training.optimizer import import_optimizer_library

log = logging.getLogger(__name__)


def check_only(config: Config) -> dict[str, object]:
    """Make the checks, and end without training."""
    with join_job(config) as control:
        config, _, links = check_job(config, control)
        check_caches(config, control)
        output = Output.of(config)
        control.on_rank0(lambda: _check_output(config, output))
        output.with_writers(control)
        log.info("The cluster is ready.")
        ranks = [member.model_dump(include={"rank", "host", "device"}) for member in control.members]
        return {"ranks": ranks, "links": links and links._asdict()}


def check_job(config: Config, control: ControlPlane) -> tuple[Config, Mesh, Links | None]:
    """Settle the config with the launcher's, and check the hosts and the links between them."""
    config = reconcile(config, control.device, control.size)
    strategy, offload = config.distributed.strategy, config.distributed.offload
    offloading = "" if offload == "none" else f" offloading {offload}"
    log.info("%s, strategy %s%s, %s", describe_members(control.members), strategy, offloading, config.train.precision)
    import_optimizer_library(config.optimizer)  # so that a missing one is reported before the preprocessing
    check_cluster(control, config, trains=True)
    if control.is_rank0 and is_elastic() and launcher_holds_store():
        log.warning(
            "This job cannot take in a node or replace rank 0's, since torchrun keeps to the first store that it has "
            "opened. Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every node."
        )
    mesh = Mesh.for_training(config.distributed, control.ranks_by_node, control.rank)
    mesh.check_fits(control.size)
    return config, mesh, probe_links(control, config.distributed)


def find_inputs(config: Config) -> None:
    if config.demo:
        demo.create_inputs(config)
    check_sources_exist(config)


def check_features(config: Config, family: Family, control: ControlPlane) -> None:
    """Refuse now what would otherwise fail only after the preprocessing or the training."""
    check_references(config, family)
    check_kernels(config.train, family, control.device)
    check_sharded_quantisation(config)
    check_token_routing(config.train, family)
    check_lora_files(
        config, family, is_resuming=bool(config.checkpoint.start_from or Output.of(config).checkpoints.steps())
    )
    announce_distillation(config, family, trains=True)
    check_exportable(config, family)
    if config.sample.every:
        jobs = [] if config.sample.needs_examples else plan_jobs(config, family)
        ImageGenerator(config, family, control.device).read_references(jobs)
    if config.validation.every and config.data.sources and not config.validates:
        log.warning("Nothing is validated, in spite of validation.every, since validation.split is 0.")
    if config.export.every and config.method != "lora":
        log.warning("export.every writes nothing, since it is for a LoRA. checkpoint.keep holds on to more steps.")
    create_objective(config, family)
    for name in config.callbacks:
        create_plugin_callback(config, name)
    import_trackers(config)
    create_repository(config.export)


def check_memory(
    config: Config, family: Family, control: ControlPlane, mesh: Mesh, output: Output, *, encodes: bool
) -> None:
    """Refuse a run that cannot fit its GPUs. Every rank calls this."""
    if not is_accelerator(control.device):
        return
    done = control.on_rank0(lambda: max(output.checkpoints.steps(), default=0), int)
    starts_later = config.checkpoint.start_from
    if done and not starts_later and control.on_rank0(lambda: _only_exports(config, output, done), bool):
        return
    changes: dict[str, object] = {"lora.init_from": None} if done or starts_later else {}  # which it does not need
    if encodes:
        check_encoding_fits(config, family, control)
    else:
        changes |= control.on_rank0(lambda: _cached_sizes(config, family), dict[str, Any])
    check_training_fits(with_values(config, changes, "the config"), family, control, mesh)


def _only_exports(config: Config, output: Output, done: int) -> bool:
    """Whether the run has ended. A length in epochs needs the manifest, so the checkpoint's own stands in for it."""
    try:
        return done >= (config.train.steps or output.checkpoints.open(done).marker.provenance.config["train"]["steps"])
    except DamagedCheckpoint:
        return False


def _cached_sizes(config: Config, family: Family) -> dict[str, Any]:
    """The resolution and clip lengths, where the config leaves them to the cache."""
    if config.data.resolution and (config.data.frames or not family.clips):
        return {}
    recipe = require_manifest(config).marker.recipe
    return {"data.resolution": config.data.resolution or recipe.resolution, **recipe.clip_settings}


def _check_output(config: Config, output: Output) -> None:
    output.check_writable()
    try:
        family = open_family(config)
    except UsageError as error:
        log.warning("The disk space for checkpoints is not checked. %s", error)
    else:
        check_model(family, config, encodes=False)
        check_disk_space(config, family, output)
