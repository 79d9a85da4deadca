"""The phases of a run, in order."""

import logging
from contextlib import ExitStack, suppress

import torch

from trainer import demo
from trainer.cache.builder import fill_cache
from trainer.cache.claims import record_claim
from trainer.cache.layout import Cache
from trainer.cache.manifest import open_manifest
from trainer.cache.mirror import Mirror
from trainer.cache.parts import JobPart
from trainer.cache.reader import CacheReader
from trainer.cluster.engine import choose_precision, choose_strategy, start_engine
from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.memory import release_memory
from trainer.cluster.rendezvous import describe_members
from trainer.cluster.team import Team, assemble
from trainer.config import Config, dump_config
from trainer.data.sources import check_sources_exist
from trainer.errors import RunError, UsageError
from trainer.export import export
from trainer.families import Family, open_family
from trainer.report.metrics import MetricsLog
from trainer.results import PreprocessResult, TrainResult
from trainer.storage import StorageError
from trainer.training.loop import Loop
from trainer.training.output import Output
from trainer.training.plan import RunPlan, plan_run

log = logging.getLogger(__name__)


def preprocess(config: Config, shard: str | None) -> PreprocessResult:
    part = JobPart.parse(shard) if shard is not None else None
    with assemble(config.distributed) as team:
        team.lead(lambda: _find_inputs(config))
        return fill_cache(config, open_family(config.model), team, part)


def train(config: Config, *, preprocess: bool) -> TrainResult:
    output = Output.of(config)
    with assemble(config.distributed) as team, ExitStack() as held:
        _announce(config, team)
        if preprocess:
            team.lead(lambda: _find_inputs(config))
        family = open_family(config.model)
        team.lead(lambda: held.enter_context(output.claimed()))

        filled = fill_cache(config, family, team) if preprocess else None
        plan = team.lead(lambda: plan_run(config, family, team, output.checkpoints, filled), RunPlan)
        if plan.resume_from == plan.steps:
            log.info("Step %d is already done. Raise train.steps to go on.", plan.steps)
        else:
            _train(config, plan, family, team, output)
            release_memory()
        exports = team.lead(lambda: _export(plan, family, team, output))
        return TrainResult(plan.steps, plan.resume_from, str(output.checkpoints.at(plan.steps)), exports, filled)


def check(config: Config) -> dict[str, object]:
    """Have the ranks meet, form their process group, and add up their numbers."""
    with assemble(config.distributed) as team:
        _announce(config, team)
        with start_engine(team, config, "fp32") as engine:
            total = engine.sum_over_ranks(torch.tensor(team.rank + 1, device=team.device)).item()
            if total != team.size * (team.size + 1) // 2:
                raise RunError(f"An all-reduce over {team.size} ranks gave the wrong sum, {total}.")
        log.info("All ranks answer.")
        return {"ranks": [member.model_dump(include={"rank", "host", "device"}) for member in team.members]}


def _announce(config: Config, team: Team) -> None:
    launcher = LauncherChoices.from_environment()
    precision = choose_precision(config.train.precision, launcher, team.device)
    log.info("%s, strategy %s, %s", describe_members(team.members), choose_strategy(launcher), precision)


def _find_inputs(config: Config) -> None:
    if config.demo:
        demo.create_inputs(config)
    check_sources_exist(config)


def _train(config: Config, plan: RunPlan, family: Family, team: Team, output: Output) -> None:
    manifest = open_manifest(Cache.of(config), plan.provenance.manifest)
    if manifest is None:
        raise UsageError(f"The cache {Cache.of(config)} is not visible here. Put it on storage that all hosts share.")
    metrics = None
    if team.leads:
        with suppress(StorageError):  # a cluster may only be allowed to read the cache
            record_claim(config, "train", manifest.id)
        (output.root / "config.yaml").write(dump_config(plan.config).encode())
        metrics = MetricsLog(output.root / "metrics.jsonl", plan.resume_from or 0)
    with start_engine(team, config, plan.precision) as engine:
        reader = CacheReader(manifest, Mirror.of(config.cache, manifest))
        loop = Loop(plan, family, team, engine, reader, output.checkpoints)
        loop.run(metrics, must_compile=config.train.compile is True)


def _export(plan: RunPlan, family: Family, team: Team, output: Output) -> list[str]:
    exports = export(plan.config, family, output.checkpoints.open(plan.steps).tensors("weights"), output.export)
    if plan.config.demo:
        exports.append(demo.draw_samples(plan.config, output.root, team.device))
    for path in exports:
        log.info("Wrote %s", path)
    return exports
