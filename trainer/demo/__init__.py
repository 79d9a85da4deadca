"""The demo's model, data and sample grid. Everything in between is an ordinary run."""

import logging

import diffusers
import torch

from trainer.config import Config
from trainer.demo.grid import generate_grid
from trainer.demo.model import build_tiny_flux1, build_tiny_sdxl, fit_vae
from trainer.demo.shapes import COLOURS, SHAPES, write_shapes
from trainer.errors import UsageError
from trainer.storage import LocalLocation, is_url, local_path

__all__ = ["create_inputs", "generate_samples"]

log = logging.getLogger(__name__)


def create_inputs(config: Config) -> None:
    if not config.data.sources or any(map(is_url, (config.data.sources[0].path, config.output_dir))):
        raise UsageError("demo: true needs folders as data.sources.0.path and output_dir.")
    data, model = (LocalLocation(local_path(path)) for path in (config.data.sources[0].path, config.model.path))
    if not data.exists():
        log.info("Drawing captioned shapes in %s", data)
        with data.staged() as folder:
            write_shapes(folder.path)
    if not model.exists():
        log.info("Building a tiny %s in %s", config.demo_family, model)
        with model.staged() as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            words = [*COLOURS, *SHAPES]
            pipeline = build_tiny_flux1(words) if config.demo_family == "flux1" else build_tiny_sdxl(words)
            fit_vae(pipeline.vae)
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
    file.write(generate_grid(pipeline.to(device), config.model.max_tokens if config.demo_family == "flux1" else None))
    return str(file)
