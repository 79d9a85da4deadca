"""What a run minimises. An objective makes its own forward passes, so the trainer knows no loss."""

from trainer.config import Config
from trainer.families import Family
from trainer.objectives.base import Batch, Model, Objective
from trainer.objectives.denoising import Denoising

__all__ = ["Batch", "Model", "Objective", "create_objective"]


def create_objective(config: Config, family: Family) -> Objective:
    return Denoising(family.noise_process(config.timesteps), config.loss)
