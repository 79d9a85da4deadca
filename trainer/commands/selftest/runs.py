"""The self-test's tiny runs, and how far one is from another."""

import json
import random
from collections.abc import Mapping
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

import trainer
from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.output import METRICS_LOG
from trainer.config import Config, with_values
from trainer.demo.model import build_tiny_flux1, build_tiny_sdxl
from trainer.demo.shapes import COLOURS, SHAPES, SIZE, Place, draw_shape, prompt
from trainer.storage import LocalLocation

STEPS = 3


def write_inputs(folder: Path) -> None:
    """Images, and models with random weights. They are the same on every host."""
    (folder / "images").mkdir()
    rng, words = random.Random(0), [*COLOURS, *SHAPES]
    for colour, shape in product(COLOURS, SHAPES):
        draw_shape(colour, shape, Place.central(rng)).save(file := folder / "images" / f"{colour}-{shape}.png")
        file.with_suffix(".txt").write_text(prompt(colour, shape))
    torch.default_generator.manual_seed(0)
    build_tiny_sdxl(words).save_pretrained(folder / "sdxl")
    build_tiny_flux1(words).save_pretrained(folder / "flux1")


def config_for(folder: Path, name: str, model: str, method: str, settings: Mapping[str, object]) -> Config:
    values = {
        "output_dir": str(folder / f"{name}-{model}"),
        "method": method,
        "model": {"path": str(folder / model), "max_tokens": 16 if model == "flux1" else None},
        "data": {"resolution": SIZE, "bucket_step": 8, "sources": [str(folder / "images")]},
        "cache": {"path": str(folder / f"cache-{model}")},
        "train": {"steps": STEPS, "batch_size": 2, "global_batch_size": 4, "log_every": 1, "precision": "fp32"},
        "optimizer": {"eps": 1e-4},  # or Adam would turn the rounding of a tiny gradient into a whole step
        "checkpoint": {"every": 1, "keep": STEPS},
        "report": {"html": False},
    }
    plain = {"train.compile": False, "train.gradient_checkpointing": False}
    return with_values(Config.model_validate(values), plain | dict(settings), "the self-test")


def errors(config: Config, reference: Config) -> tuple[float, float]:
    """The relative errors of a run's losses, and of its gradients, whose moving average Adam has kept."""
    losses, gradients = ([read(run) for run in (config, reference)] for read in (_losses, _mean_gradient))
    return _relative_error(*losses), _relative_error(*gradients)


def resumes_exactly(config: Config) -> bool:
    """Take a finished run back to its first step, and let it finish again."""
    unbroken = _last_checkpoint(config).weight_checksums
    for step in range(2, STEPS + 1):
        _checkpoint_folder(config, step).remove()
    return trainer.train(config).resumed_from == 1 and _last_checkpoint(config).weight_checksums == unbroken


def _checkpoint_folder(config: Config, step: int) -> LocalLocation:
    return LocalLocation(Path(config.output_dir, "checkpoints", f"step-{step}"))


def _last_checkpoint(config: Config) -> Checkpoint:
    return Checkpoint.open(_checkpoint_folder(config, STEPS))


def _losses(config: Config) -> Tensor:
    lines = Path(config.output_dir, METRICS_LOG).read_text().splitlines()
    return torch.tensor([json.loads(line)["loss"] or torch.nan for line in lines])


def _mean_gradient(config: Config) -> Tensor:
    state = dict(_last_checkpoint(config).tensors("optimizer"))
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")])


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
