"""The demo's model, data and sample grid. Everything in between is an ordinary run."""

import logging
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from trainer.config import Config
from trainer.demo.grid import generate_edit_grid, generate_grid
from trainer.demo.model import build_tiny_flux1, build_tiny_kontext, build_tiny_sdxl, fit_vae
from trainer.demo.shapes import COLOURS, SHAPES, Place, write_edits, write_shapes
from trainer.errors import UsageError
from trainer.storage import LocalLocation, is_url, local_path

__all__ = ["create_inputs", "generate_samples"]

log = logging.getLogger(__name__)

_BUILDERS: dict[str, Callable[[list[str]], Any]] = {
    "sdxl": build_tiny_sdxl,
    "flux1": build_tiny_flux1,
    "flux1-kontext": build_tiny_kontext,
}


def create_inputs(config: Config) -> None:
    if not config.data.sources or any(map(is_url, (config.data.sources[0].path, config.output_dir))):
        raise UsageError("demo: true needs folders as data.sources.0.path and output_dir.")
    data, model = (LocalLocation(local_path(path)) for path in (config.data.sources[0].path, config.model.path))
    edits = config.demo_family == "flux1-kontext"
    if not data.exists():
        log.info("Drawing captioned shapes in %s", data)
        with data.staged() as folder:
            (write_edits if edits else write_shapes)(folder.path)
    if not model.exists():
        log.info("Building a tiny %s in %s", config.demo_family, model)
        with model.staged() as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            pipeline = _BUILDERS[config.demo_family]([*COLOURS, *(("make", "it") if edits else SHAPES)])
            fit_vae(pipeline.vae, Place.anywhere if edits else Place.central)
            pipeline.save_pretrained(folder.path)


def generate_samples(config: Config, device: torch.device) -> str:
    """Sample the export with the stock pipeline, as a user would."""
    diffusers.utils.logging.disable_progress_bar()
    output = LocalLocation(local_path(config.output_dir))
    is_full = config.method == "full"
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        output.path / "export/pipeline" if is_full else config.model.path
    )
    if not is_full:
        pipeline.load_lora_weights(output.path / "export/pytorch_lora_weights.safetensors")
    file = output / "samples/grid.png"
    generate = generate_edit_grid if config.demo_family == "flux1-kontext" else generate_grid
    file.write(generate(pipeline.to(device), None if config.demo_family == "sdxl" else config.model.max_tokens))
    return str(file)
