"""SteadyTune's Python API. The names in `__all__` are stable; every submodule is internal.

config = trainer.load_config("sdxl.yaml", ["train.steps=500"])
trainer.preprocess(config)
print(trainer.train(config).exports)
"""

from trainer.config import Config, load_config
from trainer.errors import Interrupted, RunError, SteadyTuneError, UsageError
from trainer.results import PreprocessResult, Skipped, TrainResult

__all__ = [
    "Config",
    "Interrupted",
    "PreprocessResult",
    "RunError",
    "Skipped",
    "SteadyTuneError",
    "TrainResult",
    "UsageError",
    "load_config",
    "preprocess",
    "train",
]


def preprocess(config: Config, *, shard: str | None = None) -> PreprocessResult:
    """Encode what the cache lacks, as `--phase preprocess` does. `shard` is as `--shard`, such as `"3/8"`."""
    from trainer import run

    return run.preprocess(config, shard)


def train(config: Config, *, preprocess: bool = True) -> TrainResult:
    """Fill the cache, train or resume, and export. With `preprocess=False` this is `--phase train`."""
    from trainer import run

    return run.train(config, preprocess=preprocess)
