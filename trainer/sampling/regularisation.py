"""Generating a source's missing regularisation images with the base model (Ruiz et al. 2023)."""

import logging
from functools import partial

from trainer.base.devices import release_memory
from trainer.base.errors import UsageError
from trainer.base.text import count
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.memory import explaining_oom
from trainer.config import Config
from trainer.config.schema import SampleConfig, SourceConfig
from trainer.data.images import IMAGE_EXTENSIONS
from trainer.data.sources.base import extension
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.parallel.mesh import Mesh
from trainer.sampling.generator import ImageGenerator, generate_all
from trainer.sampling.jobs import Job, file_name

log = logging.getLogger(__name__)


def generate_missing(config: Config, family: Family, control: ControlPlane) -> None:
    """Generate the missing images. This needs no process group, so it may run before the cache is complete."""
    for source in (source for source in config.data.sources if source.generate):
        if jobs := control.on_rank0(partial(_missing_jobs, config, source), list[Job]):
            folder = config.locate(source.path)
            log.info("Generating %s into %s", count(len(jobs), "regularisation image"), folder)
            settings = SampleConfig(steps=config.sample.steps, guidance=config.sample.guidance, frames=1)
            generator = ImageGenerator(config.model_copy(update={"sample": settings}), family, control.device)
            with explaining_oom(["train.precision=bf16", "images from elsewhere, without `generate`"]):
                generator.encode(jobs[:1])
                generator.load(Trained())
                generate_all(control, Mesh(control.size, rank=control.rank), generator, jobs, folder)
            del generator
            release_memory()


def check_none_missing(config: Config) -> None:
    for index, source in enumerate(config.data.sources):
        if source.generate and (jobs := _missing_jobs(config, source)):
            raise UsageError(
                f"data.sources.{index} lacks {count(len(jobs), 'regularisation image')}, and --phase preprocess never "
                "loads the denoiser. Run once without --phase, or use `steadytune sample --checkpoint base`."
            )


def _missing_jobs(config: Config, source: SourceConfig) -> list[Job]:
    present = {file.path for file in config.locate(source.path).files() if extension(file.path) in IMAGE_EXTENSIONS}
    prompt, seeds = source.caption or "", range(config.seed, config.seed + source.generate)
    jobs = [Job(name, prompt, seed) for seed in seeds if (name := file_name(1, prompt, seed)) not in present]
    return jobs[: max(source.generate - len(present), 0)]
