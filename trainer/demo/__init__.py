"""The demo's model, data and sample grid. Everything in between is an ordinary run."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.demo.model import build_tiny_flux1, build_tiny_kontext, build_tiny_sdxl, fit_vae
from trainer.demo.motion import WORDS, build_tiny_wan, fit_clip_vae, generate_motion_grid, write_clips
from trainer.demo.shapes import COLOURS, SHAPES, Place, generate_edit_grid, generate_grid, write_edits, write_shapes
from trainer.methods.lora.files import DIFFUSERS_FILE
from trainer.storage import LocalLocation, is_url, local_path
from trainer.storage.placing import write_over

__all__ = ["create_inputs", "generate_samples"]

log = logging.getLogger(__name__)


class _Demo(NamedTuple):
    """The functions that make one value of `demo_family`."""

    write_data: Callable[[Path], None]
    build_pipeline: Callable[[], Any]
    fit_vae: Callable[[Any], None]
    generate_grid: Callable[[Any, int | None], bytes]


_DEMOS = {
    "sdxl": _Demo(write_shapes, partial(build_tiny_sdxl, [*COLOURS, *SHAPES]), fit_vae, generate_grid),
    "flux1": _Demo(write_shapes, partial(build_tiny_flux1, [*COLOURS, *SHAPES]), fit_vae, generate_grid),
    "flux1-kontext": _Demo(
        write_edits,
        partial(build_tiny_kontext, [*COLOURS, "make", "it"]),
        partial(fit_vae, place=Place.anywhere),
        generate_edit_grid,
    ),
    "wan": _Demo(write_clips, partial(build_tiny_wan, WORDS), fit_clip_vae, generate_motion_grid),
}


def create_inputs(config: Config) -> None:
    """Draw the demo's data and build its model at the paths that the config names, unless they are there already."""
    if not config.data.sources or is_url(config.data.sources[0].path) or is_url(config.output_dir):
        raise UsageError("demo: true needs folders as data.sources.0.path and output_dir.")
    data = LocalLocation(local_path(config.data.sources[0].path))
    model = LocalLocation(local_path(config.model.path))
    demo = _DEMOS[config.demo_family]
    if not data.exists():
        log.info("Drawing captioned shapes in %s", data)
        with data.staged() as folder:
            demo.write_data(folder.path)
    if not model.exists():
        log.info("Building a tiny %s in %s", config.demo_family, model)
        with model.staged() as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            pipeline = demo.build_pipeline()
            demo.fit_vae(pipeline.vae)
            pipeline.save_pretrained(folder.path)


def generate_samples(config: Config, device: torch.device) -> str:
    """Sample the export with the stock pipeline, as a user would. Return the path of the grid of samples."""
    diffusers.utils.logging.disable_progress_bar()
    output = LocalLocation(local_path(config.output_dir))
    lora = output.path / "export" / DIFFUSERS_FILE
    if lora.exists():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(config.model.path)
        pipeline.load_lora_weights(lora)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(output.path / "export/pipeline")
    max_tokens = None if config.demo_family == "sdxl" else config.model.max_tokens  # SDXL's pipeline takes no length
    grid = _DEMOS[config.demo_family].generate_grid(pipeline.to(device), max_tokens)
    write_over(output / "samples", "grid.png", grid)
    return str(output / "samples/grid.png")
