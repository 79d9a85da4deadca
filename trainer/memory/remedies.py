"""The settings to suggest when a run is out of memory."""

from collections.abc import Iterator, Mapping

from trainer.base.errors import UsageError
from trainer.config import Config, with_values

_OFFLOAD = "distributed.offload"


def ways_to_save(config: Config) -> Iterator[str]:
    """The settings that would save memory, limited to those that this config accepts."""
    train, distributed = config.train, config.distributed
    if train.gradient_checkpointing != 1:
        yield "train.gradient_checkpointing=true"
    if train.batch_size > 1:
        yield f"train.batch_size=1 with train.global_batch_size={train.global_batch_size}, for the same images a step"
    if train.precision == "fp32":
        yield "train.precision=bf16"
    if not config.cache.captions:
        yield "cache.captions=true"
    smaller = {
        "quantise": "int8" if train.quantise == "none" else "nf4",
        "offload_blocks": 1,
        "stochastic_rounding": True,
    }
    for key, value in smaller.items():
        if getattr(train, key) != value and if_allowed(config, {f"train.{key}": value}):
            yield f"train.{key}={str(value).lower()}"
    if distributed.strategy == "fsdp2":
        yield "a larger distributed.shard_size"
    elif distributed.strategy != "zero3" and if_allowed(config, {"distributed.strategy": "fsdp2"}):
        yield "distributed.strategy=fsdp2 on several GPUs"
    offloading = "zero3" if distributed.strategy.startswith("zero") else "fsdp2"  # which its launcher accepts
    if distributed.offload != "all" and if_allowed(config, {"distributed.strategy": offloading, _OFFLOAD: "all"}):
        yield f"distributed.strategy={offloading} with distributed.offload=all"
    if config.data.frames and if_allowed(config, {"distributed.context_parallel": 2}):
        yield "a larger distributed.context_parallel on several GPUs"
    yield from smaller_samples(config)


def smaller_samples(config: Config) -> list[str]:
    return ["a lower data.resolution", *["shorter data.frames"] * (max(config.data.frames, default=1) > 1)]


def if_allowed(config: Config, settings: Mapping[str, object]) -> Config | None:
    """The config with those settings, unless they go against its optimizer, adapter, precision or strategy."""
    try:
        return with_values(config, settings, "")
    except UsageError:
        return None
