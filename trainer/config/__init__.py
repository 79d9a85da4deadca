"""The typed config. Nothing here imports torch, so a mistake is reported at once."""

from trainer.config.loading import load_config, with_values
from trainer.config.schema import Config
from trainer.config.writing import dump_config, flatten, plain_config

__all__ = ["Config", "dump_config", "flatten", "load_config", "plain_config", "with_values"]
