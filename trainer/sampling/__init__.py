"""`steadytune sample`, on one rank or many."""

import logging

from trainer.checkpoint.output import Output
from trainer.checkpoint.selection import Choice, choose, open_choice
from trainer.cluster.control_plane import assemble
from trainer.cluster.health.preflight import check_cluster
from trainer.cluster.health.probe import probe_links
from trainer.cluster.launcher import reconcile
from trainer.cluster.memory import explaining_lack_of_memory
from trainer.cluster.rendezvous import describe_members
from trainer.config import Config
from trainer.families.loading.fingerprints import require_same
from trainer.parallel.context import check_context_parallel, split_tokens
from trainer.parallel.group import process_group
from trainer.results import SampledImage, SampleResult
from trainer.sampling.generator import WAYS_TO_SAVE, Painter, draw_all
from trainer.sampling.jobs import plan_jobs
from trainer.text import count

log = logging.getLogger(__name__)

_WAYS_TO_SAVE = (*WAYS_TO_SAVE, "sample.parallel=ulysses on several GPUs")


def sample(config: Config, named: str | None, out: str | None) -> SampleResult:
    """Only the leader needs the checkpoint, and only it writes."""
    jobs = plan_jobs(config)
    with assemble(config) as team:
        config = reconcile(config, team.device, team.size)
        log.info("%s, %s", describe_members(team.members), config.train.precision)
        check_cluster(team, config, trains=True)
        probe_links(team, config.distributed)

        choice = team.lead(lambda: choose(config, named), Choice)
        (config, family), parallel = choice.open_model(config), config.sample.parallel
        folder = config.locate(out) if out else Output.of(config).root / "samples" / choice.label
        team.lead(Output(folder).check_writable)
        painter = Painter(config, family, team.device)
        if parallel != "prompts":
            check_context_parallel(parallel, family.files.class_of(family.denoiser), painter.image_tokens, team)
        require_same(family, [family.denoiser], team)

        painters = team.size if parallel == "prompts" else 1
        with explaining_lack_of_memory(_WAYS_TO_SAVE), process_group(team, needed=team.size > 1) as group:
            trained = open_choice(config, family, named, choice, group.leaders_bytes)
            painter.encode({job.prompt for job in jobs[team.rank % painters :: painters]}, trained)
            denoiser = painter.load(trained)
            if painters < team.size:
                split_tokens(denoiser, parallel, group)
            draw_all(team, painter, jobs, painters, folder)
        log.info("Wrote %s to %s", count(len(jobs), "image"), folder)
        return SampleResult([SampledImage(str(folder / job.file), job.prompt, job.seed) for job in jobs])
