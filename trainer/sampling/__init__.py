"""`steadytune sample`, on one rank or many."""

import logging
from collections.abc import Sequence

from trainer.base.results import SampledImage, SampleResult
from trainer.base.text import count
from trainer.checkpoint.output import Output
from trainer.checkpoint.overrides import READ_BY_SAMPLE, check_overrides
from trainer.checkpoint.selection import Selection, load_selection, select_checkpoint
from trainer.cluster.control_plane import join_job
from trainer.cluster.health.preflight import check_cluster
from trainer.cluster.health.probe import probe_links
from trainer.cluster.launcher import reconcile
from trainer.cluster.memory import explaining_oom
from trainer.cluster.rendezvous import describe_members
from trainer.config import Config
from trainer.families import stored_networks
from trainer.families.loading.fingerprints import require_same_weights
from trainer.parallel.group import process_group
from trainer.parallel.mesh import Mesh
from trainer.sampling.distilled import announce_distillation
from trainer.sampling.generator import WAYS_TO_SAVE, ImageGenerator, generate_all
from trainer.sampling.jobs import plan_jobs, with_examples, with_prompts
from trainer.sampling.splitting import check_splitting, splitting

__all__ = ["sample", "with_prompts"]

log = logging.getLogger(__name__)

_WAYS_TO_SAVE = (*WAYS_TO_SAVE, "sample.parallel=ulysses on several GPUs")


def sample(
    config: Config, named: str | None, out: str | None, strength: float, overrides: Sequence[str] = ()
) -> SampleResult:
    """Generate the config's prompts. Only rank 0 needs the checkpoint, and only it writes.

    `overrides` are the `--set` flags that `config` was loaded with.
    """
    with join_job(config) as control:
        config = reconcile(config, control.device, control.size)
        log.info("%s, %s", describe_members(control.members), config.train.precision)
        check_cluster(control, config, trains=True)
        probe_links(control, config.distributed)

        selection = control.on_rank0(lambda: select_checkpoint(config, named), Selection)
        check_overrides("sample", config, overrides, READ_BY_SAMPLE, selection.marker)
        (config, family), parallel = selection.open_model(config), config.sample.parallel
        config, name = with_examples(config, selection.marker), selection.folder_name(strength)
        jobs = plan_jobs(config, family)
        control.on_rank0(lambda: announce_distillation(config, family, trains=False))
        folder = config.locate(out) if out else Output.of(config).root / "samples" / name
        control.on_rank0(Output(folder).check_writable)
        generator = ImageGenerator(config, family, control.device)
        check_splitting(config, family, jobs, control)
        require_same_weights(family.files, stored_networks(family), control)

        mesh = Mesh(**{"replicate" if parallel == "prompts" else "context": control.size}, rank=control.rank)
        with (
            explaining_oom(_WAYS_TO_SAVE),
            process_group(control, mesh, needed=control.size > 1) as group,
            splitting(config, family, generator, group),
        ):
            trained = load_selection(config, family, selection, group.broadcast_bytes).at_strength(strength, family)
            generator.encode(jobs[mesh.dp_rank :: mesh.dp_size], trained)
            generator.load(trained)
            jobs = generate_all(control, mesh, generator, jobs, folder)
        log.info("Wrote %s to %s", count(len(jobs), "clip" if jobs[0].file.endswith(".mp4") else "image"), folder)
        return SampleResult([SampledImage(str(folder / job.file), job.prompt, job.seed) for job in jobs])
